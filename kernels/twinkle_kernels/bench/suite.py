"""Runs contenders on problems, one at a time."""

import contextlib
from collections.abc import Generator, Sequence
from typing import Any

import torch

from twinkle_kernels.bench.cases import CASES, COMPILED
from twinkle_kernels.bench.measure import Problem, measure
from twinkle_kernels.bench.sizes import SIZES
from twinkle_kernels.bench.worker import Worker

type Row = dict[str, Any]
type Job = tuple[Problem, str]


def plan(
    ops: Sequence[str], sizes: Sequence[str], contenders: Sequence[str], device: torch.device, dtype: torch.dtype
) -> list[Job]:
    """An empty list of names means all of them, or for sizes a small and a large one that suit the device."""
    sizes = sizes or ("small", "medium" if device.type == "cpu" else "large")
    _check_names("op", ops, list(CASES))
    _check_names("size", sizes, list(SIZES))
    problems = [Problem(op, size, device, dtype) for op in dict.fromkeys(ops or CASES) for size in dict.fromkeys(sizes)]
    jobs = [(problem, name) for problem in problems for name in problem.outline().contenders()]
    _check_names("contender", contenders, list(dict.fromkeys(name for _, name in jobs)))
    # Compiling is slow, so it comes last, where a run that is cut short loses least.
    return sorted((job for job in jobs if not contenders or job[1] in contenders), key=lambda job: job[1] == COMPILED)


def run(jobs: Sequence[Job], seconds: float, time_limit: float) -> Generator[Row, None, None]:
    """Each pass is repeated for about `seconds`. A contender that needs over `time_limit` in all has failed."""
    with contextlib.closing(Worker(time_limit)) as worker:
        for problem, contender in jobs:
            names = {"op": problem.op, "size": problem.size, "shape": problem.outline().shape, "contender": contender}
            yield names | worker.call(measure, problem, contender, seconds)


def _check_names(kind: str, names: Sequence[str], known: list[str]) -> None:
    for name in names:
        if name not in known:
            raise ValueError(f"unknown {kind} {name!r}; choose from {', '.join(known)}")
