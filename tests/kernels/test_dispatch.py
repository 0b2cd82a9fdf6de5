import contextlib
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import twinkle_kernels as kernels
from tests.kernels.accuracy import WorkCounter, saved_tensors
from twinkle_kernels import backends, dispatch
from twinkle_kernels.backends.cpu.native import use_instruction_set
from twinkle_kernels.dispatch import pick_backend
from twinkle_kernels.samples import SAMPLES
from twinkle_kernels.self_check import why_wrong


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


@pytest.fixture
def add_unproven(tmp_path, monkeypatch):
    """Adds a back end whose rope returns an expression of the right `out`, and returns the list of its calls."""

    def add(expression="out"):
        package = tmp_path / "unproven"
        package.mkdir()
        (package / "__init__.py").write_text(
            "PRIORITY = 99\nCHECK_FIRST = True\nsupports = lambda *_: True\ncalls = []"
        )
        (package / "rope.py").write_text(
            "from ..reference import rope\nfrom . import calls\n"
            "def rotate(x, cos, sin, direction):\n"
            "    calls.append(direction)\n"
            "    out = rope.rotate(x, cos, sin, direction)\n"
            f"    return {expression}\n"
        )
        monkeypatch.setattr(backends, "__path__", [*backends.__path__, str(tmp_path)])
        dispatch.forget_choices()
        return dispatch._packages()["unproven"].calls

    with kernels.use_backend(None):
        yield add
    for name in [name for name in sys.modules if ".unproven" in name]:
        del sys.modules[name]
    dispatch.forget_choices()


def rotate(x):
    return kernels.rope(x, torch.ones(3, 2), torch.ones(3, 2))


def test_a_right_back_end_is_checked_once_for_each_dtype(add_unproven, caplog):
    calls = add_unproven()
    assert not calls
    assert backend_for(torch.ones(1)) == "unproven"
    first_check = list(calls)
    assert set(first_check) == {1.0, -1.0}
    verdicts = kernels.explain("rope", "cpu", torch.float32)
    assert verdicts[0] == ("unproven", True, "matched the reference at start-up")
    assert verdicts[-1] == ("reference", False, "unproven comes first")
    assert calls == first_check
    assert backend_for(torch.ones(1).half()) == "unproven"
    assert calls == first_check * 2
    assert not caplog.records


@pytest.mark.parametrize(
    ("expression", "reason"),
    [
        ("out * 1.01", "differs from the reference"),
        ("out * direction", "differs from the reference"),
        ("out / 0", "differs from the reference by inf"),
        ("out.missing", "raised AttributeError"),
    ],
    ids=["forward", "backward", "not-finite", "exception"],
)
def test_a_wrong_back_end_gives_way_and_the_log_says_why(add_unproven, caplog, expression, reason):
    add_unproven(expression)
    assert backend_for(torch.ones(1)) == backend_for(torch.ones(1)) == "cpu"
    assert reason in kernels.explain("rope", "cpu", torch.float32)[0].reason
    (record,) = caplog.records
    assert record.name == "twinkle_kernels"
    assert reason in record.getMessage()
    with kernels.use_backend("unproven"):
        assert backend_for(torch.ones(1)) == "unproven"


@pytest.mark.parametrize(
    "mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu"), WorkCounter]
)
def test_the_check_neither_sees_nor_changes_the_callers_state(add_unproven, mode):
    calls, rng_state, x = add_unproven(), torch.get_rng_state(), torch.ones(3, 4)
    with mode() as entered:
        before = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")
        assert not saved_tensors(lambda: backend_for(x))
        assert (torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")) == before
    assert -1.0 in calls
    assert backend_for(x) == "unproven"
    assert getattr(entered, "largest", 0) == 0
    assert torch.equal(torch.get_rng_state(), rng_state)


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_first_call_may_be_checkpointed(add_unproven, reentrant):
    add_unproven()
    x = torch.ones(3, 4, requires_grad=True)
    checkpoint(rotate, x, use_reentrant=reentrant).sum().backward()
    assert x.grad.tolist() == [[2, 2, 0, 0]] * 3
    assert backend_for(x) == "unproven"


def test_the_first_call_may_be_in_a_backward_pass(add_unproven):
    add_unproven()
    x = torch.ones(3, 4, requires_grad=True)
    x.register_hook(rotate)
    x.sum().backward()
    assert x.grad.tolist() == [[0, 0, 2, 2]] * 3
    assert backend_for(x) == "unproven"


def test_the_check_waits_until_a_graph_capture_is_over(add_unproven, monkeypatch):
    calls = add_unproven()
    with monkeypatch.context() as patch:
        patch.setattr(dispatch, "_is_capturing", lambda _: True)
        assert backend_for(torch.ones(1)) == "cpu"
    assert not calls
    assert backend_for(torch.ones(1)) == "unproven"


@pytest.mark.parametrize(
    "op", ["causal_conv", "gated_activation", "gated_rms_norm", "linear_logprobs", "lora_linear", "rms_norm", "rope"]
)
def test_every_back_end_passes_the_check(dtype, op):
    device = torch.empty(0).device
    (backend,) = [verdict.backend for verdict in kernels.explain(op, device, dtype) if verdict.chosen]
    assert why_wrong(op, backend, device, dtype) is None


def test_every_op_has_a_sample():
    assert set(SAMPLES) == {path.stem for path in Path(backends.__path__[0], "reference").glob("[a-z]*.py")}


def test_bad_questions():
    with pytest.raises(ValueError, match="unknown op 'fft'"):
        kernels.explain("fft", "cpu", torch.float32)
    with pytest.raises(ValueError, match="no sample call of 'fft'"):
        kernels.check_op("fft", "cpu", "cpu", torch.float32)
    with pytest.raises(ValueError, match="unavailable: needs fp32 or bf16"):
        kernels.check_op("rope", "cpu", "cpu", torch.float16)
