"""`twinkle-mcore plan`."""

from typing import TYPE_CHECKING

from twinkle_mcore.bridge.architecture import Architecture, read_config
from twinkle_mcore.bridge.lora_config import LoraPlan, lora_config_from
from twinkle_mcore.engine.inventory import Inventory
from twinkle_mcore.engine.memory.policy import usable_bytes
from twinkle_mcore.runtime.hub import resolve_model
from twinkle_mcore.runtime.mesh import DeviceMesh
from twinkle_mcore.trainer.mesh_search import Candidate, Workload, meshes

if TYPE_CHECKING:
    from twinkle_mcore.cli.commands.plan import PlanSettings

_GIB = 2**30
_COLUMNS = ("GiB", "weights", "state", "working", "micro-batch", "recompute", "time")


def run_planning(settings: "PlanSettings") -> None:
    architecture, lora = (
        Architecture.of(read_config(resolve_model(settings.model, weights=False))),
        settings.tuning.lora(),
    )
    work = Workload(
        inventory=Inventory.from_config(architecture, LoraPlan(lora_config_from(lora), architecture) if lora else None),
        seq_len=settings.seq_len,
        batch_size=settings.batch_size or 8 * settings.gpus,
        device_bytes=settings.gpu_memory * _GIB,
        devices_per_node=settings.gpus_per_node,
        itemsize=4 if settings.precision == "no" else 2,
        offload=settings.offload_optimizer,
    )
    candidates = [Candidate(work, mesh) for mesh in meshes(work, settings.gpus)]
    if not candidates:
        raise ValueError(f"No mesh of {settings.gpus} devices suits this model and --batch-size {work.batch_size}.")
    usable = f"{max(usable_bytes(work.device_bytes), 0) / _GIB:.1f} of {settings.gpu_memory:g} GiB"
    fitting = sorted((candidate for candidate in candidates if candidate.fits), key=Candidate.cost)
    if not fitting:
        least = min(candidates, key=lambda candidate: candidate.memory.total)
        remedies = ["more devices", "a shorter --seq-len", *["LoRA"] * (lora is None)]
        remedies += ["--offload-optimizer"] * (lora is None and not settings.offload_optimizer)
        raise ValueError(
            f"No mesh fits in the usable {usable}. The smallest, {least.mesh}, needs "
            f"{least.memory.total / _GIB:.1f} GiB. Try {' or '.join(remedies)}."
        )
    weights, active = (work.inventory.weight_count(active=active) for active in (False, True))
    print(f"{settings.model}: {weights:,} weights" + f", {active:,} of them active" * (active != weights))
    print(f"{'LoRA' if lora else 'Full fine-tuning'} with --batch-size {work.batch_size} of {work.seq_len} tokens")
    print(f"{len(fitting)} of {len(candidates)} meshes fit in the usable {usable}. These figures are estimates.\n")
    _print_table(fitting[: settings.top])


def _print_table(candidates: list[Candidate]) -> None:
    rows: list[tuple[str, ...]] = [(*_COLUMNS, "mesh", "flags for train")]
    quickest = candidates[0].cost()
    for each in candidates:
        sizes = (f"{size / _GIB:.1f}" for size in (each.memory.total, *each.memory))
        choices = str(each.tokens), "full" if each.recompute else "none", f"{each.cost() / quickest:.2f}x"
        rows.append((*sizes, *choices, str(each.mesh), _flags(each.mesh)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligns = [str.rjust] * len(_COLUMNS) + [str.ljust] * 2
    for row in rows:
        print("  ".join(align(cell, width) for align, cell, width in zip(aligns, row, widths, strict=True)).rstrip())


def _flags(mesh: DeviceMesh) -> str:
    sizes = {axis: getattr(mesh, f"{axis}_world_size") for axis in ("tp", "pp", "cp", "ep", "etp", "fsdp")}
    flags = [f"--{axis} {size}" for axis, size in sizes.items() if size > 1] + ["--sp"] * mesh.sequence_parallel
    return " ".join(flags) or "(none)"
