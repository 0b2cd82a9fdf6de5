"""The counts of one step, taken after a step that warms it up."""

from typing import Any

from benchmarks.counts.tally import Tally
from benchmarks.counts.trainers import Rows, Step, samples

_SAMPLES, _LENGTH = 4, 32


def counted(step: Step, rows: Rows, micro_batch: int) -> Tally:
    tally = Tally()
    with tally.counting():
        step(rows, micro_batch)
    return tally


def step_counts(step: Step) -> dict[str, Any]:
    rows = samples(_SAMPLES, _LENGTH)
    counted(step, rows, _SAMPLES)
    whole, halves = counted(step, rows, _SAMPLES), counted(step, rows, _SAMPLES // 2)
    longer = counted(step, samples(_SAMPLES, 2 * _LENGTH), _SAMPLES)
    return {
        "launches": whole.launches.total(),
        "launches_per_further_micro_batch": halves.launches.total() - whole.launches.total(),
        "host_reads": whole.reads.total(),
        "host_reads_per_further_micro_batch": halves.reads.total() - whole.reads.total(),
        "saved_bytes_per_token": (longer.saved_bytes - whole.saved_bytes) // (_SAMPLES * _LENGTH),
        "launches_by_op": dict(whole.launches.most_common()),
        "host_reads_by_op": dict(whole.reads),
    }


def traffic(step: Step) -> dict[str, Any]:
    """Each of two data ranks calls this."""
    rows = samples(_SAMPLES, _LENGTH)
    counted(step, rows, _SAMPLES)
    collectives = counted(step, rows, _SAMPLES // 2).collectives
    # Of two ranks, each sends half a buffer to scatter or gather it. An all-reduce does both.
    sent = sum(size if name.startswith("allreduce") else size // 2 for name, size in collectives)
    return {"collectives": len(collectives), "bytes_sent_by_each_rank": sent, "buffers": collectives}


def peak_bytes(step: Step, lengths: tuple[int, ...]) -> dict[int, int]:
    """For one sample of each length, beyond the weights and the optimizer's state."""
    counted(step, samples(1, _LENGTH), 1)
    return {length: counted(step, samples(1, length), 1).peak_bytes for length in lengths}
