import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "gpu_check.sh"


def rehearse(out, python, *stages, percent=100):
    env = {**os.environ, "OUT": str(out), "PYTHON": str(python), "TIME_PERCENT": str(percent)}
    result = subprocess.run(["sh", SCRIPT, "--rehearse", *stages], env=env, capture_output=True, text=True)
    summary = (out / "summary.txt").read_text().splitlines() if result.returncode < 2 else []
    return result, {line.split()[0]: " ".join(line.split()[1:-2]) for line in summary}


def test_a_stage_that_fails_or_hangs_loses_nothing_else(tmp_path):
    python = tmp_path / "python"
    python.write_text('#!/bin/sh\necho "ran $*"\ncase $* in setup.py*) exit 1 ;; *doctor) exec sleep 600 ;; esac\n')
    python.chmod(0o755)
    result, verdicts = rehearse(tmp_path, python, "build", "doctor", "race-tiny", "bench-all", percent=5)
    assert result.returncode == 1
    verdicts.pop("install")
    assert verdicts == {"build": "FAILED", "doctor": "OUT OF TIME", "race-tiny": "ok", "bench-all": "ok"}
    assert "ran -m twinkle_mcore doctor" in (tmp_path / "log.txt").read_text()


def test_an_unknown_stage_is_refused(tmp_path):
    result, _ = rehearse(tmp_path, sys.executable, "race")
    assert result.returncode == 2 and "race-tiny" in result.stderr


def test_rehearsed_race_trains_both_sides_alike(tmp_path):
    result, verdicts = rehearse(tmp_path, sys.executable, "race-tiny", percent=1000)
    assert verdicts["race-tiny"] == "ok", result.stdout
    results = json.loads((tmp_path / "race-tiny.json").read_text())["results"]
    ours, peer = results["twinkle-mcore"], results["tuned-peer"]
    assert ours["first_loss"] == pytest.approx(peer["first_loss"], abs=1e-3)
    assert ours["ratio"] == ours["tokens_per_second"] / peer["tokens_per_second"]
