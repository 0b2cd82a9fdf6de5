"""Bad input and bad luck on one rank reach every rank, and nothing hangs."""

import atexit
import os
import re
import signal
import sys
import time

import pytest

from tests.support.layouts import mesh_of
from tests.support.models import (
    CALLS,
    ROWS,
    adapter_folder,
    assert_same_tensors,
    assert_within,
    build,
    expected,
    model_folder,
    train,
)
from tests.support.ranks import Job, run_ranks
from twinkle_mcore import initialize
from twinkle_mcore.loss import CrossEntropyLoss
from twinkle_mcore.runtime import launcher
from twinkle_mcore.verify import compare


class FailsOnLastRank(CrossEntropyLoss):
    def __call__(self, inputs, outputs):
        if launcher.rank() == launcher.world_size() - 1:
            raise KeyError("no such field")
        return super().__call__(inputs, outputs)


def _bad_calls(layout, base, adapter):
    model = build(base, adapter, device_mesh=mesh_of(layout))
    last = model.device_mesh.data_rank == 1
    model.set_loss(FailsOnLastRank)
    with pytest.raises(KeyError, match="no such field"):
        model.forward_backward(inputs=ROWS)
    model.set_loss("CrossEntropyLoss")
    logps = compare.model_outcome(model, CALLS[:1]).logps
    with pytest.raises(ValueError, match="holds 999, outside the model's vocabulary"):
        model.forward_backward(inputs=[{"input_ids": [1, 999], "labels": [3, 4]}] if last else ROWS)
    with pytest.raises(TypeError, match="advantage"):
        model.forward_backward(inputs=ROWS, **({"advantage": 1} if last else {}))
    with pytest.raises(ValueError, match="different inputs"):
        model.forward_backward(inputs=ROWS[launcher.rank() :])
    with pytest.raises(RuntimeError, match="same model calls"):
        (model.forward_only if last else model.forward_backward)(inputs=ROWS)
    rest = compare.model_outcome(model, CALLS[1:])
    return type(rest)(logps + rest.logps, rest.gradients)


@pytest.mark.parametrize("layout", ["dp2 x pp2", "fsdp2 x tp2"])
def test_a_bad_call_raises_on_every_rank_and_loses_nothing(layout):
    base = model_folder("qwen3")
    adapter = adapter_folder(base)
    for outcome in run_ranks(4, _bad_calls, layout, base, adapter):
        assert_within(compare.outcome_errors(outcome, expected(base, adapter)))


class NanOnLastRank(CrossEntropyLoss):
    def __call__(self, inputs, outputs, poison=False):
        result = super().__call__(inputs, outputs)
        spoiled = poison and launcher.rank() == launcher.world_size() - 1
        return result | {"loss": result["loss"] * float("nan")} if spoiled else result


def _skip_a_step(layout, base, norm_type):
    model, twin = (build(base, device_mesh=mesh_of(layout)) for _ in range(2))
    model.set_loss(NanOnLastRank)
    model.forward_backward(inputs=ROWS, poison=True)
    model.clip_grad_and_step(norm_type=norm_type)
    assert model.calculate_metric(True)["skipped steps"] == 1
    twin.set_loss(NanOnLastRank)
    assert train(model, CALLS) == train(twin, CALLS)
    assert_same_tensors(model.get_state_dict(), twin.get_state_dict())


@pytest.mark.parametrize(("layout", "norm_type"), [("dp2 x pp2", 2), ("fsdp2", float("inf"))])
def test_a_step_that_is_not_finite_is_skipped_everywhere(layout, norm_type):
    ended = Job(mesh_of(layout).world_size, _skip_a_step, layout, model_folder("qwen3"), norm_type).wait()
    assert not any(rank.status for rank in ended), ended
    assert "Step 1 is skipped: its gradient is not finite" in ended[0].output


def _stall(base, how):
    initialize(global_device_mesh=mesh_of("tp2 x dp2"))
    model = build(base)
    train(model, CALLS)
    initialize(global_device_mesh=mesh_of("tp2 x dp2"), timeout=3)
    if launcher.rank() == 2:
        if how == "frozen":
            os.kill(os.getpid(), signal.SIGSTOP)
        elif how == "between calls":
            time.sleep(600)
        else:
            model.model[0].decoder.layers[1].register_forward_hook(lambda *_: time.sleep(600))
    train(model, CALLS)


@pytest.mark.parametrize("how", ["frozen", "between calls", "inside a layer"])
def test_a_timeout_names_the_stuck_rank(how):
    first = Job(4, _stall, model_folder("qwen3"), how).wait(timeout=120, ranks=slice(2))[0]
    (verdict,) = [line for line in first.output.splitlines() if "no progress for 3 s" in line]
    assert first.status == 1
    assert re.findall(r"rank (\d)", verdict) == ["2"]


def _crash(base):
    model = build(base, device_mesh=mesh_of("pp2 x dp2"))
    if launcher.rank() == 3:
        model.model[0].register_forward_hook(lambda *_: 1 / 0)
    try:
        train(model, CALLS)
    except ZeroDivisionError as error:
        sys.last_exc = error  # as the interpreter does before it runs exit handlers, which a forked process skips
        atexit._run_exitfuncs()
        raise


def test_a_crash_on_one_rank_ends_the_others_with_its_error():
    for ended in Job(4, _crash, model_folder("qwen3")).wait():
        assert ended.status == 1 and "ZeroDivisionError: division by zero" in ended.output


def _impossible(base, layout, message):
    with pytest.raises(ValueError, match=message):
        build(base, device_mesh=mesh_of(layout))


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ("tp3", "Sizes that work: 1, 2, 4, 8"),
        ("pp3", "any product from 1 to 2"),
        ("dp3 x ep3", "no experts"),
        ("dp2", "needs 2 processes, but the job has 3"),
    ],
)
def test_an_impossible_mesh_is_refused_before_weights_are_read(layout, message, tmp_path):
    (tmp_path / "config.json").write_bytes((model_folder("llama") / "config.json").read_bytes())
    run_ranks(3, _impossible, tmp_path, layout, message)
