"""The ops under `torch.compile`, `opcheck` and CUDA graphs."""

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

import twinkle_kernels as kernels
from tests.kernels.accuracy import outputs_and_gradients, randn

WIDTH, VOCAB = 16, 53
CUSTOM_OPS = {
    *("rms_norm", "rms_norm_backward", "gated_activation", "gated_activation_backward", "rope"),
    *("lora_linear", "lora_linear_backward", "fold_head", "head_gradients", "rotated_heads", "rotated_heads_backward"),
}


def make_inputs(tokens, trained, dtype=torch.float32):
    shapes = [(WIDTH,), (2 * WIDTH, WIDTH), (2 * WIDTH,), (VOCAB, WIDTH)]
    base = [randn(*shape, dtype=dtype, std=0.5, grad=trained) for shape in shapes]
    labels = torch.randint(VOCAB, (tokens,))
    labels[1] = -100
    adapter = [randn(5, WIDTH, dtype=dtype, std=0.3), randn(2 * WIDTH, 5, dtype=dtype, std=0.3)]
    return [randn(tokens, WIDTH, dtype=dtype), *base, *adapter, torch.randn(tokens, 3), labels]


def layer(x, gain, weight, bias, head, a, b, angles, labels, seed=3, group=None):
    normed, skip = kernels.rms_norm_with_skip(x, gain, 1e-5)
    rotated = kernels.rope(normed.view(-1, 2, WIDTH // 2), angles.cos(), angles.sin()).flatten(1)
    tables = angles[:, :2].cos(), angles[:, :2].sin()
    q, k, v = kernels.rotated_heads(rotated.view(-1, 1, 4, 4), 2, *tables, (gain[:4], gain[4:8]), 0.1)
    rotated = torch.cat([q, k, v], 1).flatten(1)
    wide = kernels.lora_linear(rotated, weight, bias, a, b, scale=2.0, dropout=0.25, seed=seed, ranks=(2, 3))
    wide = kernels.lora_linear(x, weight, None, None, None, residual=wide)
    hidden, stream = kernels.rms_norm(kernels.gated_activation(wide), gain, 1e-5, residual=skip)
    options = {"entropy": True, "softcap": 9.0, "low_rank": (x[:, :2], head[:, :2])} if head.requires_grad else {}
    scores = kernels.linear_token_scores(hidden, head, labels, temperature=0.7, argmax=True, group=group, **options)
    total = scores.logprobs + scores.argmax
    return stream, total if scores.entropy is None else total + scores.entropy


def assert_same_as_eager(compiled, inputs, **options):
    results = (
        outputs_and_gradients(lambda *x, f=f: f(*x, **options), inputs, torch.float32) for f in (compiled, layer)
    )
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)


class CustomOpCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "twinkle_kernels":
            self.calls.append((func, args))
        return func(*args, **(kwargs or {}))


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("trained", [False, True], ids=["frozen", "trained"])
def test_one_graph_serves_every_length_and_seed(trained):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, backend=counter, fullgraph=True)
    for tokens in (7, 12, 21, 32):
        assert_same_as_eager(compiled, make_inputs(tokens, trained), seed=2**40 + tokens)
    # The first graph has fixed sizes, and the second is general.
    assert counter.frame_count == 2


def test_inductor():
    assert_same_as_eager(torch.compile(layer, fullgraph=True), make_inputs(7, trained=False))


@pytest.mark.parametrize("trained", [False, True], ids=["frozen", "trained"])
def test_collectives_are_traced(trained):
    if not dist.is_initialized():  # it stays, as it does once a test has built a model
        dist.init_process_group("gloo", store=dist.HashStore(), world_size=1, rank=0)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    assert_same_as_eager(compiled, make_inputs(7, trained), group=dist.group.WORLD)


def test_eager_calls_skip_the_custom_ops():
    with CustomOpCalls() as seen:
        outputs_and_gradients(layer, make_inputs(7, trained=True), torch.float32)
    assert not seen.calls


def test_opcheck(monkeypatch):
    with monkeypatch.context() as patch, CustomOpCalls() as seen:
        patch.setattr(torch.compiler, "is_compiling", lambda: True)
        for trained, dtype in [(False, torch.float32), (True, torch.bfloat16)]:
            outputs_and_gradients(layer, make_inputs(7, trained, dtype), dtype)
    assert {op._opname for op, _ in seen.calls} == CUSTOM_OPS
    for op, args in seen.calls:
        has_autograd = op._opname in ("rms_norm", "gated_activation", "rope", "rotated_heads", "lora_linear")
        leaves = [
            x.detach().requires_grad_(has_autograd and x.requires_grad) if torch.is_tensor(x) else x for x in args
        ]
        torch.library.opcheck(op, leaves)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("trained", [False, True], ids=["frozen", "trained"])
def test_gpu_graph_replays_on_new_values(trained):
    with torch.device("cuda"):
        inputs = make_inputs(7, trained)
    if not any(v.backend == "triton" and v.chosen for v in kernels.explain("lora_linear", "cuda", torch.float32)):
        pytest.skip("the reference's dropout makes a generator, which cannot be captured")

    def step():
        loss = sum(out.sum() for out in layer(*inputs))
        return loss.detach(), *torch.autograd.grad(loss, [x for x in inputs if x.requires_grad])

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        captured = step()
    inputs[0].data.normal_()
    graph.replay()
    torch.testing.assert_close(captured, step())
