"""The memory that `twinkle-mcore plan` predicts, against the peak of a real training step on the CPU under Linux.

python -m benchmarks.plan_memory [CASE...]
"""

import os
import random
import sys
import tempfile
from typing import Any, NamedTuple

import torch
from torch.distributed.elastic.utils.distributed import get_free_port

from twinkle_kernels.bench.meters import resident_bytes
from twinkle_mcore import DeviceMesh, get_logger
from twinkle_mcore.bridge.architecture import Architecture, read_config
from twinkle_mcore.bridge.lora_config import LoraPlan, lora_config_from
from twinkle_mcore.engine.inventory import Inventory
from twinkle_mcore.model import MegatronModel
from twinkle_mcore.runtime.device import select_device, total_memory
from twinkle_mcore.runtime.groups import host_world
from twinkle_mcore.runtime.hub import resolve_model
from twinkle_mcore.runtime.messages import gather_values
from twinkle_mcore.trainer.mesh_search import Candidate, Workload
from twinkle_mcore.verify.fixtures import shrunken

_LORA = {"r": 8, "target_modules": "all-linear"}


class Case(NamedTuple):
    model: str
    lora: bool
    sizes: dict[str, Any]
    batch_size: int
    seq_len: int

    @property
    def mesh(self) -> DeviceMesh:
        return DeviceMesh.from_sizes(device_type="cpu", **self.sizes)


_SMOL, _PYTHIA, _GRANITE = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "EleutherAI/pythia-160m",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
)
CASES = {
    "alone": Case(_SMOL, True, {}, 2, 1024),
    "dp": Case(_PYTHIA, False, {"dp_size": 2}, 2, 1024),
    "fsdp": Case(_SMOL, False, {"fsdp_size": 2}, 2, 512),
    "tp": Case(_PYTHIA, True, {"tp_size": 2, "sequence_parallel": True}, 2, 1024),
    "pp": Case(_SMOL, True, {"pp_size": 2}, 2, 1024),
    "cp": Case(_SMOL, True, {"cp_size": 2}, 1, 2048),
    "ep": Case(_GRANITE, True, {"dp_size": 2, "ep_size": 2}, 2, 512),
}


def predicted(case: Case, architecture: Architecture) -> float:
    lora = LoraPlan(lora_config_from(_LORA), architecture) if case.lora else None
    work = Workload(
        inventory=Inventory.from_config(architecture, lora),
        seq_len=case.seq_len,
        batch_size=case.batch_size,
        device_bytes=total_memory(select_device("cpu")) / case.mesh.world_size,
        device_type="cpu",
    )
    return Candidate(work, case.mesh).memory.total


def _train(case: Case, config: Any, lengths: tuple[int, ...]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = MegatronModel(folder, config, device_mesh=case.mesh, mixed_precision="bf16", load_weights=False)
    if case.lora:
        model.add_adapter_to_model("default", _LORA)
    tokens = random.Random(case.mesh.data_rank)
    for length in lengths:
        count = case.batch_size // case.mesh.data_world_size
        ids = [tokens.choices(range(config.vocab_size), k=length + 1) for _ in range(count)]
        model.forward_backward(inputs=[{"input_ids": row[:-1], "labels": row[1:]} for row in ids])
        model.clip_grad_and_step()


def measured(case: Case, architecture: Architecture) -> int:
    """How far this rank's resident size rises. A shrunken model goes first, to load the code."""
    _train(case, shrunken(architecture.config, architecture.head_dim, case.mesh), (64,))
    before, _ = resident_bytes()
    _train(case, architecture.config, (4, case.seq_len))  # the first step only makes the optimizer's state
    return resident_bytes()[1] - before


def _run_rank(rank: int, port: int, case: Case, architecture: Architecture, plan: float) -> None:
    place = {"RANK": rank, "WORLD_SIZE": case.mesh.world_size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in place.items()})
    torch.set_num_threads(1)
    get_logger(log_level="WARNING")
    peak = max(gather_values(measured(case, architecture), host_world()))
    cells = [case.model.partition("/")[2], "LoRA" if case.lora else "all", str(case.mesh)]
    cells += [f"{case.batch_size} x {case.seq_len}", f"{plan / 2**20:,.0f}", f"{peak / 2**20:,.0f}"]
    if rank == 0:
        print("| " + " | ".join([*cells, f"{plan / peak - 1:+.0%}"]) + " |", flush=True)


def main(names: list[str]) -> None:
    if unknown := set(names) - set(CASES):
        sys.exit(f"There is no case {', '.join(sorted(unknown))}. Choose from {', '.join(CASES)}.")
    print(
        "| Model | Trains | Mesh | Batch | Predicted, MiB | Measured, MiB | Error |",
        "|---" * 7 + "|",
        sep="\n",
        flush=True,
    )
    for case in (CASES[name] for name in names or CASES):
        architecture = Architecture.of(read_config(resolve_model(case.model, weights=False)))
        arguments = get_free_port(), case, architecture, predicted(case, architecture)
        torch.multiprocessing.start_processes(_run_rank, arguments, case.mesh.world_size, start_method="fork")


if __name__ == "__main__":
    main(sys.argv[1:])
