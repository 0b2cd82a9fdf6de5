import pytest
import torch

import twinkle_kernels as kernels
from twinkle_kernels.backends.cpu.native import use_instruction_set
from twinkle_kernels.dispatch import pick_backend


def backend_for(x):
    return pick_backend("rope", x).__name__.split(".")[-2]


def test_the_fastest_supporting_back_end_is_the_default():
    with kernels.use_backend(None):
        assert backend_for(torch.ones(1)) == backend_for(torch.ones(1).bfloat16()) == "cpu"
        assert backend_for(torch.ones(1).half()) == backend_for(torch.ones(1, device="meta")) == "reference"


def test_overrides_nest():
    with kernels.use_backend("cpu"):
        with kernels.use_backend("reference"):
            assert backend_for(torch.ones(1)) == "reference"
        assert backend_for(torch.ones(1)) == "cpu"
        assert backend_for(torch.ones(1).half()) == "reference"


@pytest.mark.parametrize("override", [kernels.use_backend, use_instruction_set])
def test_an_unknown_name_lists_the_choices(override):
    with pytest.raises(ValueError, match="choose from"), override("abacus"):
        pass


@pytest.mark.parametrize("train_head", [False, True])
def test_no_op_reads_a_value_from_the_device(train_head):
    """Meta tensors have no values, so whatever would sync a GPU fails on them."""

    def meta(*shape, dtype=torch.bfloat16, grad=True):
        return torch.empty(shape, dtype=dtype, device="meta", requires_grad=grad)

    x, table = meta(6, 8), meta(6, 2, dtype=torch.float32, grad=False)
    normed, skip = kernels.rms_norm_with_skip(x, meta(8), 1e-5)
    q = kernels.rope(normed.view(6, 2, 4), table, table)
    layout = kernels.AttentionLayout([kernels.QueryRun(0, 2, ((0, 2),)), kernels.QueryRun(2, 4, ((0, 6),))])
    attended = kernels.packed_attention(q, q[:, :1], q[:, 1:], layout).flatten(1)
    hidden = kernels.gated_activation(
        kernels.lora_linear(attended, meta(8, 8), None, meta(2, 8), meta(8, 2), residual=skip)
    )
    labels = meta(6, dtype=torch.int64, grad=False)
    kernels.linear_token_scores(hidden, meta(11, 4, grad=train_head), labels, argmax=True).logprobs.sum().backward()
    assert x.grad.shape == x.shape
