"""Count what a LoRA step would cost a GPU: launches, host reads, saved bytes, collectives and memory."""

import argparse
import json
import multiprocessing
import os
import socket
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.counts import measures
from benchmarks.counts.trainers import MODELS, TRAINERS, config_of, ours

_LENGTHS = (4096, 8192, 16384, 32768)
_VOCABULARIES = (32768, 131072)
type Table = list[dict[str, Any]]


def _for_every_trainer(measure: Callable[..., dict[str, Any]]) -> Table:
    return [
        {"model": family, "trainer": name, **measure(make(config_of(family)))}
        for family in MODELS
        for name, make in TRAINERS.items()
    ]


def _steps() -> Table:
    return _for_every_trainer(measures.step_counts)


def _traffic() -> Table:
    return _for_every_trainer(measures.traffic)


def _memory() -> Table:
    table: Table = []
    for size in _VOCABULARIES:
        peaks = measures.peak_bytes(ours(config_of("qwen3", vocab_size=size, num_hidden_layers=4)), _LENGTHS)
        table.append({"vocabulary": size} | {f"MiB_at_{n}": round(peak / 2**20, 1) for n, peak in peaks.items()})
    return table


_PARTS = {"steps": (_steps, 1), "traffic": (_traffic, 2), "memory": (_memory, 1)}


def _run_rank(work: Callable[[], Table], environment: dict[str, str]) -> Table:
    os.environ.update(environment, CUDA_VISIBLE_DEVICES="", MASTER_ADDR="127.0.0.1")
    torch.set_num_threads(1)
    table = work()
    dist.barrier()  # no rank may leave while another still talks to it
    return table


def _on_ranks(work: Callable[[], Table], ranks: int) -> Table:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        job = {"MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": str(ranks)}
    places = [job | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]
    with ProcessPoolExecutor(ranks, multiprocessing.get_context("fork")) as pool:
        first, *_ = pool.map(_run_rank, [work] * ranks, places)
    return first


def _markdown(table: Table) -> str:
    columns = [name for name, value in table[0].items() if not isinstance(value, dict | list)]
    lines = [[name.replace("_", " ") for name in columns], ["---"] * len(columns)]
    lines += [[row[name] if isinstance(row[name], str) else f"{row[name]:,}" for name in columns] for row in table]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.counts", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=_PARTS, default=list(_PARTS), help="the tables to make")
    parser.add_argument("--json", action="store_true", help="print JSON, which also has the counts by op")
    arguments = parser.parse_args()
    tables = {name: _on_ranks(*_PARTS[name]) for name in arguments.only}
    print(json.dumps(tables, indent=1) if arguments.json else "\n\n".join(map(_markdown, tables.values())))


if __name__ == "__main__":
    main()
