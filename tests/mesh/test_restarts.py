"""torchrun's own restarts, which keep its store."""

from tests.support.commands import output_of, torchrun

PROGRAM = """
import os, pathlib, time, torch
from twinkle_mcore.runtime import groups, launcher, messages
groups.join_job(torch.device("cpu"))
ranks = messages.gather_values(launcher.rank(), groups.host_world())
assert os.environ["TORCHELASTIC_RESTART_COUNT"] == "1" or launcher.rank() == 0
time.sleep(1)  # for the watchdog to find the last attempt's failure, if it can
# A file each, since the lines that two ranks print can run into one another.
pathlib.Path(f"met-{launcher.rank()}").write_text(str(messages.gather_values(ranks, groups.host_world())))
"""


def test_a_restarted_job_meets_afresh(tmp_path):
    (tmp_path / "job.py").write_text(PROGRAM)
    flags = ["--standalone", "--local-addr", "127.0.0.1", "--nproc_per_node=2", "--max-restarts=1"]
    output = output_of(torchrun(*flags, "job.py", cwd=tmp_path))
    assert "AssertionError" in output
    assert [path.read_text() for path in tmp_path.glob("met-*")] == ["[[0, 1], [0, 1]]"] * 2
