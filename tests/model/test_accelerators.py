"""Transformer Engine and apex, through doubles of their interfaces. Nothing here runs the real libraries."""

import functools
import logging
import os
import sys

import pytest
import torch

import twinkle_kernels as kernels
from tests.support.doubles import apex
from tests.support.doubles import transformer_engine as engine
from tests.support.doubles.installing import installed
from tests.support.layouts import mesh_of
from tests.support.models import (
    CALLS,
    ROWS,
    adapter_folder,
    assert_matches_oracle,
    assert_same_tensors,
    assert_within,
    build,
    expected,
    model_folder,
    reference_weights,
    train,
)
from tests.support.ranks import run_ranks
from twinkle_kernels.dispatch import explain
from twinkle_kernels.self_check import why_wrong
from twinkle_mcore.engine.optimizers import OptimizerRecipe
from twinkle_mcore.runtime.log import get_logger
from twinkle_mcore.runtime.megatron_shim import hide_if_broken
from twinkle_mcore.verify import checks, compare, oracle

FP8_SIZES = {"hidden_size": 48, "intermediate_size": 64, "head_dim": 16}
STEPS = [*CALLS, CALLS[0]]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def _on_the_cpu(monkeypatch):
    monkeypatch.setattr("twinkle_mcore.runtime.device.best_device_type", lambda: "cpu")


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(get_logger(), "propagate", True)
    caplog.set_level(logging.INFO)
    return caplog


def broken(*arguments, **options):
    raise RuntimeError("no kernel image is available")


@functools.cache
def subject(family, lora, **sizes):
    """A model, its adapter, the exact outcome, and the gradient error that bf16 may have."""
    base = model_folder(family, **sizes)
    adapter = adapter_folder(base) if lora else None
    exact = expected(base, adapter)
    in_bf16 = oracle.reference_outcome(oracle.load_reference(base, adapter, torch.bfloat16), ROWS)
    return base, adapter, exact, compare.LOW_PRECISION_FACTOR * compare.overall_gradient_error(in_bf16, exact)


def assert_good_in_bf16(family, lora, **options):
    base, adapter, exact, limit = subject(family, lora)
    actual = compare.model_outcome(build(base, adapter, mixed_precision="bf16", **options), CALLS)
    assert compare.overall_gradient_error(actual, exact) <= limit


# Transformer Engine's attention and norm


@pytest.mark.parametrize(
    ("family", "lora", "options"),
    [
        ("qwen2", True, {"recompute_granularity": "selective", "recompute_modules": ["core_attn", "mlp"]}),
        ("qwen3", False, {"recompute_granularity": "full"}),
    ],
)
def test_transformer_engine_runs_attention_and_norms(family, lora, options):
    with installed(engine) as calls:
        assert_good_in_bf16(family, lora, **options)
        calls.clear()  # of the start-up check's
        assert_good_in_bf16(family, lora, **options)
    assert calls["attention"] and calls["norm"]


class WindowTooWide(engine.DotProductAttention):
    def forward(self, *tensors, window_size, **options):
        return super().forward(*tensors, window_size=(-1, 0), **options)


def test_a_wrong_transformer_engine_is_passed_over(log):
    with installed(engine, DotProductAttention=WindowTooWide, rmsnorm_bwd=broken) as calls:
        assert_good_in_bf16("qwen2", True)
        calls.clear()
        assert_good_in_bf16("qwen2", True)
    assert not calls
    assert "transformer_engine back end, which differs from the reference" in log.text
    assert "transformer_engine back end, which raised RuntimeError: no kernel image" in log.text


class WithoutWindows(engine.DotProductAttention):
    def has_fused_kernel(self, attn_mask_type, window_size):
        return window_size == (-1, 0)


def test_attention_without_a_fused_kernel_goes_to_the_next_back_end(log):
    with installed(engine, DotProductAttention=WithoutWindows) as calls:
        assert_good_in_bf16("qwen2", True, recompute_granularity="selective", recompute_modules=["core_attn"])
    assert calls["attention"] and not calls["unfused attention"]
    assert log.text.count("has no fused kernel") == 1


@pytest.mark.parametrize("op", ["packed_attention", "rms_norm"])
def test_the_ops_match_in_fp16(op):
    with installed(engine):
        assert why_wrong(op, "transformer_engine", "cpu", torch.float16) is None


@pytest.mark.parametrize(("tokens", "weight_dtype"), [(0, torch.bfloat16), (3, torch.float32)])
def test_norms_that_the_library_refuses_take_the_reference(tokens, weight_dtype):
    x, weight = torch.full((tokens, 8), 2.0).bfloat16().requires_grad_(), torch.ones(8, dtype=weight_dtype)
    with installed(engine), kernels.use_backend("transformer_engine"):
        normed = kernels.rms_norm(x, weight, 0.0)
        normed.sum().backward()
    assert normed.equal(torch.ones_like(x)) and not x.grad.any()


def test_the_users_attention_switches_are_kept(monkeypatch):
    monkeypatch.setenv("NVTE_FUSED_ATTN", "0")
    build(model_folder("llama"))
    assert os.environ["NVTE_FUSED_ATTN"] == "0"


def test_a_library_that_fails_to_import_counts_as_absent(tmp_path, monkeypatch, log):
    (tmp_path / "misbuilt.py").write_text("raise OSError('undefined symbol')")
    monkeypatch.syspath_prepend(tmp_path)
    hide_if_broken("misbuilt", "misbuilt.pytorch")
    with pytest.raises(ImportError):  # which Megatron catches
        __import__("misbuilt.pytorch")
    del sys.modules["misbuilt"]
    assert "Not using misbuilt: importing it raised OSError('undefined symbol')" in log.text


# FP8


def build_fp8(base, adapter=None, **options):
    return build(base, adapter, mixed_precision="fp8", **options)


class Unrounded(engine.Float8CurrentScalingQuantizer):
    """Without FP8's noise, everything around the matmuls can be held to bf16's bound."""

    def rounded(self, values):
        return values


def fp8_outcome(base, adapter, layout=""):
    with installed(engine, Float8CurrentScalingQuantizer=Unrounded) as calls:
        model = build_fp8(base, adapter, device_mesh=mesh_of(layout) if layout else None)
        explain("packed_attention", "cpu", torch.bfloat16)
        calls.clear()  # of the start-up checks'
        return compare.model_outcome(model, CALLS), dict(calls)


@pytest.mark.parametrize(("lora", "layout"), [(True, ""), (False, ""), (False, "tp2+sp"), (True, "fsdp2")])
def test_fp8_runs_the_base_matmuls_of_the_layers(lora, layout):
    base, adapter, exact, limit = subject("llama", lora, **FP8_SIZES)
    actual, calls = run_ranks(2, fp8_outcome, base, adapter, layout)[0] if layout else fp8_outcome(base, adapter)
    assert compare.overall_gradient_error(actual, exact) <= limit
    assert calls["fp8 TN"] == 4 * calls["attention"]
    assert calls.get("fp8 NT", 0) == (0 if lora else calls["fp8 TN"])


def test_fp8_draws_the_dropout_masks_of_bf16():
    base, _, _, limit = subject("llama", True, **FP8_SIZES)
    adapter = adapter_folder(base, lora_dropout=0.5)
    plain = compare.model_outcome(build(base, adapter, mixed_precision="bf16"), CALLS)
    assert compare.overall_gradient_error(fp8_outcome(base, adapter)[0], plain) <= limit


def test_fp8_keeps_nothing_between_calls(tmp_path):
    base, adapter, exact, limit = subject("llama", True, **FP8_SIZES)
    with installed(engine):
        model = build_fp8(base, adapter, recompute_granularity=None)
        assert compare.overall_gradient_error(compare.model_outcome(model, CALLS), exact) > limit  # it does round
        model.clip_grad_and_step()
        resumed = build_fp8(base, adapter, recompute_granularity="full")
        resumed.resume_from_checkpoint(model.save("saved", tmp_path, save_optimizer=True))
        assert train(resumed, CALLS) == train(model, CALLS)
    assert_same_tensors(resumed.get_state_dict(), model.get_state_dict())


def doubled_gemm(*operands, **options):
    return 2 * engine.general_gemm(*operands, **options)[0], None, None, None


@pytest.mark.parametrize(
    ("replacements", "sizes", "cause"),
    [
        ({"is_fp8_available": lambda return_reason: (False, "Needs 8.9.")}, FP8_SIZES, "here: Needs 8.9. Use bf16"),
        ({"is_fp8_available": broken}, FP8_SIZES, "does not load"),
        ({"general_gemm": doubled_gemm}, FP8_SIZES, "differs from the plain path"),
        ({}, {}, r"multiples of 16.*layers.0.self_attn.* is \[40, 96\]"),
    ],
)
def test_fp8_says_why_it_cannot_run(replacements, sizes, cause):
    with installed(engine, **replacements), pytest.raises(ValueError, match=cause):
        build_fp8(model_folder("llama", **sizes))


def test_fp8_needs_the_library():
    with pytest.raises(ValueError, match=r"transformer_engine is not installed|needs a CUDA device"):
        build_fp8(model_folder("llama", **FP8_SIZES))


# apex


def trainer(base, **options):
    model = build(base, **options)
    model.set_optimizer("AdamW", **checks.ADAM)
    return model


@functools.cache
def trained_reference():
    return reference_weights(model_folder("qwen3"), None, STEPS)[0]


def assert_trained_right(weights):
    assert_within(compare.tensor_errors(weights, trained_reference()))


def trained_with_apex(base, layout="", **options):
    with installed(apex) as calls:
        model = trainer(base, device_mesh=mesh_of(layout) if layout else None, **options)
        outcome = compare.model_outcome(model, CALLS)
        model.zero_grad()
        train(model, STEPS[:1])
        calls.clear()  # of the start-up checks'
        train(model, STEPS[1:])
        return outcome, model.get_state_dict(), dict(calls)


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("", {}),
        ("dp2", {"ddp_config": {"bucket_size": 2000}, "recompute_granularity": "full", "token_budget": 64}),
        ("tp2+sp", {}),
        ("pp2", {}),
        ("fsdp2", {}),
    ],
)
def test_apex_accumulates_and_steps(layout, options):
    base, _, exact, _ = subject("qwen3", False)
    work = functools.partial(trained_with_apex, base, layout, **options)
    for outcome, weights, calls in run_ranks(2, work) if layout else [work()]:
        assert_within(compare.outcome_errors(outcome, exact))
        assert_trained_right(weights)
        assert calls["adam"] and ("wgrad" in calls) == (layout != "fsdp2")


def test_an_adapter_after_full_fine_tuning_gets_no_weight_gradients():
    base, adapter, exact, _ = subject("qwen2", True)
    with installed(apex) as calls:
        model = build(base)
        model.forward_backward(inputs=CALLS[1])
        model.add_adapter_to_model("default", adapter)
        calls.clear()
        assert_within(compare.outcome_errors(compare.model_outcome(model, CALLS), exact))
    assert not calls["wgrad"]


def test_a_checkpoint_moves_between_machines_with_and_without_apex(tmp_path):
    def one_step(index):
        model = trainer(model_folder("qwen3"))
        if index:
            model.resume_from_checkpoint(tmp_path / str(index - 1))
        train(model, [STEPS[index]])
        model.save(str(index), tmp_path, save_optimizer=True)
        return model.get_state_dict()

    with installed(apex):
        one_step(0)
    one_step(1)
    with installed(apex) as calls:
        assert_trained_right(one_step(2))
    assert calls["adam"] == 3 + 2  # the start-up check, and one for each group


def coupled_decay(*arguments):
    apex.multi_tensor_adam(*arguments[:8], 0, *arguments[9:])


def overwriting(x, grad, total):
    apex.wgrad_gemm_accum_fp32(x, grad, total.zero_())


@pytest.mark.parametrize(
    ("adam", "wgrad", "cause"),
    [(coupled_decay, overwriting, "it differs from the plain path"), (broken, broken, "it raised RuntimeError")],
)
def test_a_wrong_apex_is_passed_over(adam, wgrad, cause, log):
    with installed(apex, multi_tensor_adam=adam, wgrad_gemm_accum_fp32=wgrad):
        assert_matches_oracle(model_folder("qwen3"))
        model = trainer(model_folder("qwen3"))
        train(model, STEPS)
    assert_trained_right(model.get_state_dict())
    for feature in ("fused Adam", "weight-gradient accumulation"):
        assert log.text.count(f"Not using apex's {feature}: {cause}") == 1


@pytest.mark.parametrize(
    ("options", "resumed"), [({"amsgrad": True}, {}), ({"foreach": True}, {}), ({}, {"maximize": True})]
)
def test_options_that_apex_lacks_take_torchs_adam(options, resumed):
    def stepped():
        weight = torch.ones(2, 3)
        weight.grad = torch.arange(6.0).view(2, 3)
        optimizer = OptimizerRecipe.of("AdamW", checks.ADAM | options).build([weight], [], weight.device)
        optimizer.param_groups[0].update(resumed)
        apex.calls.clear()
        optimizer.step()
        return weight

    with installed(apex) as calls:
        weight = stepped()
        assert not calls
    torch.testing.assert_close(weight, stepped())
