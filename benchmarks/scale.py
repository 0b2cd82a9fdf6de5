"""What one rank of a large job spends on the host, on PyTorch's fake process group and meta tensors. It needs Linux.

python -m benchmarks.scale [--cases llama3-70b] [--worlds 64 512 4096] [--repeats 3] [--json]
"""

import argparse
import contextlib
import gc
import json
import logging
import multiprocessing
import os
import pickle
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, cast
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.testing._internal.distributed import fake_pg  # noqa: F401  (registers the backend)
from transformers import AutoConfig

from twinkle_kernels.bench.meters import resident_bytes
from twinkle_mcore import DeviceMesh
from twinkle_mcore.bridge import backbone
from twinkle_mcore.bridge.lora_config import LoraPlan, lora_config_from
from twinkle_mcore.bridge.sources import StoredTensors
from twinkle_mcore.bridge.stored_names import StoredLayout
from twinkle_mcore.bridge.tiles import Shapes, Tile
from twinkle_mcore.engine.call import Summary, by_data_rank
from twinkle_mcore.engine.planner import Bounds, plan_call
from twinkle_mcore.engine.routing import Routing
from twinkle_mcore.engine.samples import read_samples
from twinkle_mcore.engine.units import Sharing
from twinkle_mcore.model import MegatronModel, megatron
from twinkle_mcore.runtime import groups, messages
from twinkle_mcore.runtime.log import get_logger

LLAMA3_70B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
QWEN3_30B_A3B = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 40960,
}
SAMPLES_PER_DATA_RANK, SAMPLE_TOKENS, TOKEN_BUDGET = 8, (256, 4096), 16384
_LORA = {"r": 16, "target_modules": "all-linear"}
_META = torch.device("meta")


class Case(NamedTuple):
    config: dict[str, Any]
    sizes: dict[str, Any]  # of the mesh; `dp_size` takes the ranks that are left


CASES = {
    "llama3-70b": Case(LLAMA3_70B, {"tp_size": 8, "pp_size": 4, "sequence_parallel": True}),
    "llama3-70b-fsdp": Case(LLAMA3_70B, {"fsdp_size": 64}),
    "qwen3-30b-a3b": Case(QWEN3_30B_A3B, {"tp_size": 2, "pp_size": 2, "ep_size": 8, "sequence_parallel": True}),
}


@dataclass
class Report:
    world: int
    rank: int
    mesh: str = ""
    model_weights: int = 0
    seconds: dict[str, float] = field(default_factory=dict)  # of CPU time, for each phase of the set-up
    held_mib: float = 0.0  # resident after the set-up, over the size before it
    peak_mib: float = 0.0
    groups_created: int = 0
    groups_joined: int = 0
    tiles_read: int = 0
    weights_read: int = 0
    masters: dict[str, int] = field(default_factory=dict)  # the weights whose optimizer state this rank holds
    planned_samples: int = 0
    summary_bytes: int = 0
    plan_seconds: float = 0.0

    @property
    def setup_seconds(self) -> float:
        return sum(self.seconds.values())


class _UnreadTensors(StoredTensors):
    """A checkpoint's index under the published names, which counts what is asked of it."""

    def __init__(self, shapes: Shapes, report: Report) -> None:
        super().__init__(Path())
        self.shapes, self.dtypes, self._report = dict(shapes), dict.fromkeys(shapes, torch.bfloat16), report

    def fill(self, tile: Tile) -> None:
        self._report.tiles_read += 1
        self._report.weights_read += tile.values.numel()


@contextlib.contextmanager
def _simulated_rank(report: Report) -> Iterator[None]:
    """Every backend is the fake one, and the device is a meta device of 80 GiB."""
    new_group, device_module = c10d._new_process_group_helper, torch.get_device_module

    def new_fake_group(size: int, rank: int | None, ranks: list[int], _: str, *args: Any, **kwargs: Any) -> Any:
        report.groups_created += 1
        report.groups_joined += rank is not None
        return new_group(size, rank, ranks, "fake", *args, **kwargs)

    with (
        patch.dict(os.environ, WORLD_SIZE=str(report.world), RANK=str(report.rank)),
        patch.object(c10d, "_new_process_group_helper", new_fake_group),
        patch.object(torch, "get_device_module", lambda device=None: device_module("cpu")),
        patch.object(torch, "meta", torch.cpu, create=True),  # where FSDP looks for the device's module
        patch.object(torch.cpu, "set_rng_state", torch.set_rng_state, create=True),
        patch("torch.distributed.fsdp._fully_shard._fully_shard._get_device_from_mesh", lambda _: _META),
        patch.object(megatron, "select_device", lambda _: _META),
        patch.object(groups, "total_memory", lambda _: 80 * 2**30),
        patch.object(groups, "join_job", lambda _: None),
        patch.dict(groups._BACKENDS, meta="nccl"),
    ):
        backbone.point_megatron_at(_META)
        dist.init_process_group("fake", store=dist.HashStore(), rank=report.rank, world_size=report.world)
        yield


def _set_up(case: Case, mesh: DeviceMesh, report: Report) -> MegatronModel:
    @contextlib.contextmanager
    def phase(name: str) -> Iterator[None]:
        start = time.process_time()
        yield
        report.seconds[name] = time.process_time() - start

    def open_weights(self: backbone.Backbone, folder: Path) -> Any:
        published = StoredLayout(self.architecture.family.stored, self.shapes).shapes(self.shapes)
        return backbone.ModelWeights(_UnreadTensors(published, report), self.architecture, self.shapes)

    def count_masters(name: str) -> None:
        report.masters[name] = sum(piece.values.numel() for piece in model._slots.get(None).training_state().masters)

    with phase("groups"):
        groups.MeshGroups(mesh, _META)
    with phase("model"), tempfile.TemporaryDirectory() as folder:
        config = AutoConfig.for_model(**case.config)
        config.save_pretrained(folder)
        with patch.object(backbone.Backbone, "open_weights", open_weights):
            model = MegatronModel(folder, config, device_mesh=mesh, mixed_precision="bf16")
    with phase("full"):
        count_masters("full")
    with phase("lora"):
        model.add_adapter_to_model("default", _LORA)
        count_masters("lora")
    report.mesh, report.model_weights = str(mesh), model._backbone.weight_count
    return model


def _whole_pipeline(case: Case) -> list[bytes]:
    """What the stages tell each other, from a model of one stage: a fake group only echoes a rank's own part."""
    told: list[bytes] = []

    def record(_: backbone.Backbone, own: Any) -> Any:
        told.append(pickle.dumps(own))
        return own

    report = Report(1, 0)
    with _simulated_rank(report), patch.object(backbone.Backbone, "across_stages", record):
        _set_up(case, DeviceMesh(), report)
    return told


def _plan_one_step(model: MegatronModel, report: Report) -> None:
    """From the pickled summaries that a call gathers to this rank's micro-batches and routes."""
    mesh, vocab_size = model.device_mesh, model.config.vocab_size
    sharing = Sharing(model._backbone.rotary.frequency_class, 1.0)

    def summary(data_rank: int) -> bytes:
        random = np.random.default_rng(data_rank)
        lengths = random.integers(*SAMPLE_TOKENS, SAMPLES_PER_DATA_RANK)
        tokens = (random.integers(vocab_size, size=length + 1) for length in lengths)
        rows = [{"input_ids": ids[:-1], "labels": ids[1:]} for ids in tokens]
        samples = read_samples(rows, vocab_size, shifted=True, need_labels=True, ignore_index=-100)
        return pickle.dumps(("step", None, Summary.of(samples, 1, sharing)))

    of_data_ranks = [summary(data_rank) for data_rank in range(mesh.data_world_size)]
    gathered = [of_data_ranks[mesh.data_rank_of(rank)] for rank in range(mesh.world_size)]
    with patch.object(messages, "_gather_bytes", lambda *_: [bytes(memoryview(payload)) for payload in gathered]):
        start = time.process_time()
        _, summaries = messages.together_sharing("step", model._groups.host_world, tuple, len)
        units = [summary.units for summary in by_data_rank(cast(list[Summary], summaries), mesh)]
        plan = plan_call(units, mesh, Bounds(TOKEN_BUDGET))
        Routing(plan, model._groups.host_data)
        report.plan_seconds = time.process_time() - start
    report.planned_samples, report.summary_bytes = sum(plan.counts), sum(map(len, gathered))


def _one_rank(case: Case, world: int, rank: int, told: list[bytes]) -> Report:
    report, answers = Report(world, rank), map(pickle.loads, told)
    before, _ = resident_bytes()
    with _simulated_rank(report), patch.object(backbone.Backbone, "across_stages", lambda *_: next(answers)):
        mesh = DeviceMesh.from_sizes(world_size=world, dp_size=None, **case.sizes)
        model = _set_up(case, mesh, report)
        report.held_mib, report.peak_mib = ((size - before) / 2**20 for size in resident_bytes())
        _plan_one_step(model, report)
    return report


def _in_new_process[T](work: Callable[..., T], *arguments: object) -> T:
    """Forked, so that the imports are done and nothing else is."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(work, *arguments).result()


def measure(case: Case, worlds: list[int], repeats: int = 1) -> Iterator[Report]:
    """The first and the last rank at each world size, each the quickest of its repeats."""
    told = _in_new_process(_whole_pipeline, case)
    for world in worlds:
        for rank in (0, world - 1):
            runs = [_in_new_process(_one_rank, case, world, rank, told) for _ in range(repeats)]
            best = min(runs, key=lambda run: run.setup_seconds)
            best.plan_seconds = min(run.plan_seconds for run in runs)
            yield best


def _line(name: str, report: Report) -> str:
    phases = ", ".join(f"{phase} {seconds:.3f}" for phase, seconds in report.seconds.items())
    return (
        f"{name}, rank {report.rank} of {report.world} ({report.mesh}): {report.setup_seconds:.2f} s ({phases}), "
        f"{report.held_mib:.1f} MiB (peak {report.peak_mib:.1f}), "
        f"{report.groups_created} groups created and {report.groups_joined} joined, "
        f"{report.tiles_read} tiles; planning {report.planned_samples} samples from "
        f"{report.summary_bytes / 2**20:.1f} MiB takes {1000 * report.plan_seconds:.0f} ms"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--worlds", nargs="+", type=int, default=[64, 512, 4096], help="multiples of 64")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--json", action="store_true", help="print one JSON object a line")
    options = parser.parse_args()
    if options.repeats < 1 or any(world < 1 or world % 64 for world in options.worlds):
        parser.error("--repeats must be positive, and each of --worlds a positive multiple of 64")
    get_logger().setLevel(logging.ERROR)
    # The libraries import more on first use.
    for name in options.cases:
        architecture = backbone.Architecture.of(AutoConfig.for_model(**CASES[name].config | {"num_hidden_layers": 1}))
        backbone.Backbone.outline(architecture)
        LoraPlan(lora_config_from(_LORA), architecture)
    gc.freeze()
    for name in options.cases:
        for report in measure(CASES[name], options.worlds, options.repeats):
            print(json.dumps({"case": name, **asdict(report)}) if options.json else _line(name, report), flush=True)


if __name__ == "__main__":
    main()
