import contextlib
import json
import math
import signal
import sys
import time

import pytest
import torch

from tests.support.ranks import run_ranks
from twinkle_kernels.bench import cases, report
from twinkle_kernels.bench.measure import PASSES, Problem, measure
from twinkle_kernels.bench.meters import extra_bytes
from twinkle_kernels.bench.worker import Worker, _outcome
from twinkle_mcore.cli import main

CPU = torch.device("cpu")


@pytest.mark.parametrize("op", cases.CASES)
@pytest.mark.parametrize("contender", [cases.OURS, cases.EAGER])
def test_contenders_compute_the_same_thing(op, contender):
    measured = measure(Problem(op, "tiny", CPU, torch.float32), contender, seconds=0)
    assert all(measured[name]["error"] < 1e-5 for name in PASSES)


@pytest.mark.parametrize("slope", [1.5, math.nan])
def test_a_wrong_gradient_shows_in_the_error(monkeypatch, slope):
    def wrong(x):
        out = x * 2
        if out.requires_grad:
            out.register_hook(lambda gradient: gradient * slope)
        return out

    monkeypatch.setitem(
        cases.CASES,
        "double",
        lambda _, draw: cases.Case("", [draw.trained(4, 4)], wrong, lambda x: 2 * x, {"wrong": wrong}),
    )
    measured = measure(Problem("double", "tiny", CPU, torch.float32), "wrong", seconds=0)
    assert [measured[name]["error"] for name in PASSES] == pytest.approx([0, slope - 1], nan_ok=True)


def _measured_temporaries(sizes):
    measured = []
    for make in (lambda size: torch.ones(size, dtype=torch.uint8), lambda size: b"x" * size):
        make(2**27)  # An earlier, higher peak must not count.
        measured.append([extra_bytes(lambda size=size, make=make: len(make(size)), CPU) for size in sizes])
    return measured


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_cpu_memory_counts_temporaries_inside_and_outside_torch():
    """In a process of its own, as a contender is: here, earlier tests have changed how malloc keeps memory."""
    sizes = [2**26, 2**24, 2**24]
    assert run_ranks(1, _measured_temporaries, sizes)[0] == [pytest.approx(sizes, abs=2**22)] * 2


def test_a_killed_or_stuck_contender_costs_only_its_own_result():
    with contextlib.closing(Worker(time_limit=600)) as worker:
        assert worker.call(signal.raise_signal, signal.SIGKILL) == {"failed": "killed, probably for memory"}
        assert worker.call(dict, [("ms", 1)]) == {"ms": 1}
    with contextlib.closing(Worker(time_limit=0.1)) as worker:
        assert worker.call(time.sleep, 600) == {"failed": "took over 0.1 s"}


def test_errors_become_labels():
    assert _outcome(torch.empty, (2**50,)) == {"failed": "out of memory"}
    assert _outcome(__import__, ("absent_peer.ops",)) == {"skipped": "needs absent_peer"}
    assert _outcome(int, ("x",))["failed"].startswith("ValueError: invalid literal")


def test_command_writes_table_json_and_plot(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    only = ["twinkle", "eager", "bare-matmuls", "liger-fused-ce"]
    files = ["--json", str(tmp_path / "bench.json"), "--plot", str(tmp_path / "bench.svg")]
    main(["bench", "linear_logprobs", "--size", "tiny", "--device", "cpu", "--dtype", "bf16", "--only", *only, *files])
    rows = json.loads((tmp_path / "bench.json").read_text())["results"]
    assert [row["contender"] for row in rows] == only
    ours, eager, floor, liger = rows
    assert 0 < ours[PASSES[1]]["error"] < 2 * eager[PASSES[1]]["error"] < 0.02
    assert floor[PASSES[1]]["error"] is None and report.why_unmeasured(liger).startswith("skipped")
    for text in (capsys.readouterr().out, (tmp_path / "bench.svg").read_text()):
        assert "twinkle (cpu)" in text and f"{eager[PASSES[1]]['ms']:,.3f}" in text and "skipped: needs" in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["softmax"], "unknown op 'softmax'"),
        (["--size", "huge"], "unknown size 'huge'"),
        (["lora_linear", "--only", "liger"], "unknown contender 'liger'"),
        (["--seconds", "nan"], "--seconds must be"),
        (["--plot", "bench.txt"], "--plot must end in"),
        (["--json", "absent/bench.json"], "a folder that exists"),
    ],
)
def test_refusals(arguments, message, capsys):
    with pytest.raises(SystemExit) as exit:
        main(["bench", *arguments])
    error = capsys.readouterr().err
    assert exit.value.code != 0 and message in error and error.count("\n") == 1
