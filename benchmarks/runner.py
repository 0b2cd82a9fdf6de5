"""Run the contenders of one workload, one after another and each in a process of its own."""

import argparse
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import torch

from benchmarks.contenders import CONTENDERS
from benchmarks.processes import run_apart
from benchmarks.workload import DEVICE, DTYPE, Result, Workload
from twinkle_kernels.bench.machine import hardware, versions

_PACKAGES = ("torch", "transformers", "peft", "trl", "liger-kernel", "twinkle-kit", "megatron-core", "twinkle-mcore")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def machine() -> dict[str, Any]:
    return {"hardware": hardware(DEVICE), "dtype": str(DTYPE).removeprefix("torch."), "versions": versions(_PACKAGES)}


def run_contenders(workload: Workload, names: Sequence[str]) -> Iterator[tuple[str, Result]]:
    """The first peer that takes a size of micro-batch tries each, and its fastest is that of the peers after it."""
    for name in names:
        print(f"Running {name} on {workload.name} ...", file=sys.stderr, flush=True)
        sizes = workload.peer_tokens if name.endswith("-peer") else workload.peer_tokens[:1]
        ranks = 1 if name == "matmul-limit" else workload.ranks
        tries = {
            size: run_apart(contend, name, asdict(replace(workload, peer_tokens=(size,))), ranks=ranks)
            for size in sizes
        }
        best = max(tries, key=lambda size: tries[size].get("tokens_per_second", 0))
        if len(tries) > 1 and "error" not in tries[best]:
            workload = replace(workload, peer_tokens=(best,))
            tries[best]["tried"] = {size: result.get("tokens_per_second") for size, result in tries.items()}
        yield name, tries[best]


def contend(name: str, workload: Mapping[str, Any]) -> Result:
    torch.manual_seed(0)
    return CONTENDERS[name](Workload(**workload))
