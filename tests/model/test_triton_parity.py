"""Log-probs and every gradient against Hugging Face + PEFT, with Triton forced on."""

import pytest

from tests.kernels.interpreter import interpret_triton_without_a_gpu
from tests.support.models import adapter_folder, assert_matches_oracle, model_folder
from twinkle_kernels import use_backend

triton = pytest.importorskip("triton")
interpret_triton_without_a_gpu()

ALWAYS = {
    "gated_activation._forward_kernel",
    "gated_activation._backward_kernel",
    "linear_logprobs._fold_kernel",
    "linear_logprobs._accumulate_kernel",
    "rms_norm._forward_kernel",
    "rms_norm._backward_kernel",
    "rotated_heads._forward_kernel",
}
FULL_TRAINING = {"linear_logprobs._differentiate_kernel", "rms_norm._weight_gradient_kernel"}


@pytest.fixture
def launched(monkeypatch):
    names, interface = set(), triton.runtime.KernelInterface
    bind_grid = interface.__getitem__

    def record(kernel, grid):
        names.add(f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__}")
        return bind_grid(kernel, grid)

    monkeypatch.setattr(interface, "__getitem__", record)
    return names


@pytest.mark.parametrize(("family", "lora"), [("qwen3", True), ("qwen3", False), ("llama", True), ("qwen2", False)])
def test_gradients_match(launched, family, lora):
    model = model_folder(family)
    with use_backend("triton"):
        assert_matches_oracle(model, adapter_folder(model) if lora else None)
    assert launched >= (ALWAYS | {"rotated_heads._backward_kernel"} if lora else ALWAYS | FULL_TRAINING)
