"""Layers replayed from CUDA graphs. Without a GPU, a "graph" runs its pass again on the same fixed tensors."""

import contextlib

import pytest
import torch

from tests.kernels.interpreter import interpret_triton_without_a_gpu
from tests.support.models import VOCAB, adapter_folder, assert_within, build, expected, model_folder
from tests.support.ranks import run_ranks
from twinkle_kernels import use_backend
from twinkle_mcore import DeviceMesh
from twinkle_mcore.engine import replays
from twinkle_mcore.layers.replay import Replay
from twinkle_mcore.verify import compare, oracle

pytest.importorskip("triton")
interpret_triton_without_a_gpu()

ON_GPU = torch.cuda.is_available()
SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 2}
pytestmark = pytest.mark.skipif(ON_GPU and torch.cuda.get_device_capability()[0] != 9, reason="needs a Hopper GPU")


class RunsAgain:
    def __init__(self, size):
        pass

    def warm_up(self, run):
        run()

    def capture(self, run):
        return torch.enable_grad()(run) if torch.is_grad_enabled() else run


@contextlib.contextmanager
def counting_replays(on_gpu=ON_GPU):
    calls, call = [], Replay.__call__
    with pytest.MonkeyPatch.context() as patch, use_backend(None if on_gpu else "triton_hopper"):
        patch.setattr(Replay, "__call__", lambda *args: calls.append(len(args[1])) or call(*args))
        if not on_gpu:
            patch.setattr(replays, "GraphMemory", RunsAgain)
        yield calls


def rows(*lengths, shared=0):
    ids = torch.randint(VOCAB, (len(lengths), max(lengths) + 1), generator=torch.Generator().manual_seed(sum(lengths)))
    ids[:, :shared] = ids[0, :shared]
    return [{"input_ids": own[:n], "labels": own[1 : n + 1]} for own, n in zip(ids.tolist(), lengths, strict=True)]


# The second is captured, and the third has other boundaries and a shared prefix.
CALLS = [rows(20, 9), rows(5, 31, 8), rows(70, 66, 3, shared=60)]
ROWS = [row for call in CALLS for row in call]


def quick(model, adapter=None, **options):
    return build(model, adapter, mixed_precision="bf16" if ON_GPU else "no", **{"cuda_graphs": True} | options)


def assert_matches(actual, model, adapter, all_rows=ROWS):
    exact = expected(model, adapter, all_rows)
    if not ON_GPU:
        return assert_within(compare.outcome_errors(actual, exact))
    peer = oracle.reference_outcome(oracle.load_reference(model, adapter, torch.bfloat16), all_rows)
    errors = [compare.overall_gradient_error(outcome, exact) for outcome in (actual, peer)]
    assert errors[0] <= compare.LOW_PRECISION_FACTOR * errors[1]
    errors = [compare.logp_error(outcome.logps, exact.logps) for outcome in (actual, peer)]
    assert errors[0] <= compare.LOW_PRECISION_FACTOR * errors[1]


@pytest.mark.parametrize(
    ("family", "lora"),
    [("qwen3", {}), ("llama", None), ("gemma3_text", {"modules_to_save": ["embed_tokens", "q_norm"]})],
    ids=["lora", "whole", "saved-modules"],
)
def test_replayed_gradients_match(family, lora):
    model = model_folder(family, **SMALL)
    adapter = None if lora is None else adapter_folder(model, **lora)
    with counting_replays() as calls:
        outcome = compare.model_outcome(quick(model, adapter), CALLS)
    assert calls == [128, 128]
    assert_matches(outcome, model, adapter)


def test_a_graph_follows_steps_adapters_and_longer_batches():
    folder = model_folder("qwen3", **SMALL | {"num_hidden_layers": 1})
    adapters = [adapter_folder(folder, seed=seed) for seed in (0, 1)]

    def program():
        model, results = quick(folder, adapters[0]), []
        model.add_adapter_to_model("other", adapters[1])
        for call in (*CALLS[:2], *[rows(90, 100, 80)] * 2, CALLS[2]) if ON_GPU else CALLS[:2]:
            for name in ("default", "other"):
                results += model.forward_backward(inputs=call, adapter_name=name)["logps"]
                model.clip_grad_and_step(adapter_name=name)
            for disabled in (False, True):
                results += model.forward_only(inputs=call, disable_lora=disabled)["logps"]
        return torch.cat(results)

    with counting_replays() as calls, pytest.MonkeyPatch.context() as patch:
        replayed = program()
        patch.setattr(replays, "_MOST_GRAPHS", 0)
        assert replayed.equal(program())
    assert len(calls) == (12 if ON_GPU else 4)


@pytest.mark.parametrize("cause", ["option", "dropout", "hook", "patch", "recompute"])
def test_what_a_graph_would_get_wrong_runs_plainly(cause):
    folder = model_folder("qwen3", **SMALL | {"num_hidden_layers": 1})
    options = {"option": {"cuda_graphs": False}, "recompute": {"recompute_granularity": "full"}}.get(cause, {})
    with counting_replays() as calls:
        model = quick(folder, adapter_folder(folder, lora_dropout=0.1 * (cause == "dropout")), **options)
        if cause == "hook":
            model.model[0].decoder.layers[0].register_forward_hook(lambda *_: None)
        if cause == "patch":
            model.apply_patch(lambda chunk: None)
        for _ in range(2):
            model.forward_backward(inputs=CALLS[0])
    assert not calls


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("qwen3_moe", {}, "experts"),
        ("qwen3", {"recompute_granularity": "selective"}, "selective recompute"),
        ("qwen3", {}, "needs a Hopper GPU with Triton, bf16 or fp16"),
    ],
)
def test_a_model_that_can_never_be_replayed_is_refused(family, options, cause):
    with pytest.raises(ValueError, match=f"cuda_graphs does not work with .*{cause}"):
        build(model_folder(family), cuda_graphs=True, **options)


def _on_a_data_rank(model, adapter):
    interpret_triton_without_a_gpu()
    with counting_replays(on_gpu=False) as calls:
        outcome = compare.model_outcome(
            build(model, adapter, device_mesh=DeviceMesh.from_sizes(dp_size=2), cuda_graphs=True), CALLS
        )
    return outcome, calls


@pytest.mark.skipif(ON_GPU, reason="the ranks run on the CPU, where this process's Triton cannot")
def test_data_ranks_sum_replayed_gradients():
    model = model_folder("qwen3", **SMALL | {"num_hidden_layers": 1})
    for outcome, calls in run_ranks(2, _on_a_data_rank, model, adapter_folder(model)):
        assert calls == [128, 128]
        assert_matches(outcome, model, adapter_folder(model))
