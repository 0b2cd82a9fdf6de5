"""Ray mode. One program, with one cluster and five actors, runs everything that needs Ray."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from twinkle_mcore import DeviceGroup, DeviceMesh, initialize
from twinkle_mcore.ray_mode.shares import Shares, prompt_places


def is_running(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def test_a_driver_program(tmp_path):
    root = Path(__file__).parents[2]
    with tempfile.TemporaryDirectory() as short:  # Ray keeps sockets there, whose paths have a small limit
        environment = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
        environment |= {"RAY_TMPDIR": short, "HOME": str(tmp_path), "OMP_NUM_THREADS": "1"}
        environment["PYTHONPATH"] = os.pathsep.join([str(root), *filter(None, [os.environ.get("PYTHONPATH")])])
        # Other tests may be using the machine's cores and memory.
        environment |= {"RAY_raylet_start_wait_time_s": "300", "RAY_worker_register_timeout_seconds": "300"}
        environment["RAY_memory_monitor_refresh_ms"] = "0"
        command, log = [sys.executable, "-m", "tests.ray_mode.program"], tmp_path / "log"
        with log.open("w") as output:
            driver = subprocess.Popen(
                command, cwd=tmp_path, env=environment, stdout=output, stderr=output, start_new_session=True
            )
        try:
            assert driver.wait(800) == 0, log.read_text()[-8000:]
            pids = (tmp_path / "pids").read_text().split()
            deadline = time.monotonic() + 60
            while (left := [pid for pid in pids if is_running(int(pid))]) and time.monotonic() < deadline:
                time.sleep(0.2)
            assert not left
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(driver.pid, signal.SIGKILL)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(1, 5), min_size=1, max_size=7), st.integers(1, 5))
def test_shares_keep_pairs_prompts_and_keywords_together(widths, ranks):
    rows = [{"input_ids": [7] * width} for width in widths for _ in range(2)]
    numbers, shares = list(range(len(rows))), Shares.of(rows, ranks, unit=2)
    assert [number for own in shares.slices for number in numbers[own]] == numbers
    matrix = torch.tensor(numbers)[:, None].expand(-1, max(widths))
    given = {"ref_chosen_logps": numbers[::2], "ref_outputs": {"logps": matrix, "loss": None}, "topk": 3}
    for own, part in zip(shares.slices, shares.keywords(given, aligns=True), strict=True):
        assert part["ref_chosen_logps"] == numbers[own][::2] and len(numbers[own]) % 2 == 0 and part["topk"] == 3
        longest = max((len(row["input_ids"]) for row in rows[own]), default=0)
        assert part["ref_outputs"]["logps"].equal(matrix[own, :longest])
    places = prompt_places(rows, ranks)
    assert sorted(place for own in places for place in own) == numbers
    assert sum(len({widths[place // 2] for place in own}) for own in places) == len(set(widths))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": [DeviceGroup("a", 1, "cpu")] * 2}, "a name of its own"),
        ({"groups": [DeviceGroup("a", 2, "cpu", gpus_per_worker=2)]}, "gpus_per_worker"),
        ({"groups": [DeviceGroup("a", 2, "cpu")], "global_device_mesh": DeviceMesh(tp_world_size=4)}, "fits none"),
    ],
)
def test_bad_groups_are_refused_before_ray_starts(options, message):
    with pytest.raises(ValueError, match=message):
        initialize(mode="ray", **options)
