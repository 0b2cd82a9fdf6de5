"""Memory per rank for weights, gradients and optimizer state, on the CPU under Linux.

torchrun --nproc_per_node 4 -m benchmarks.mesh_memory FOLDER tp|pp|fsdp|dp lora|full
"""

import ctypes
import gc
import sys
from pathlib import Path
from typing import NamedTuple

from transformers import AutoConfig

from twinkle_kernels.bench.meters import resident_bytes
from twinkle_mcore import DeviceMesh, is_master
from twinkle_mcore.model import MegatronModel
from twinkle_mcore.runtime.groups import host_world
from twinkle_mcore.runtime.launcher import world_size
from twinkle_mcore.runtime.messages import gather_values

_ROWS = [{"input_ids": [1, 2, 3, 4], "labels": [2, 3, 4, 5]}]


class Memory(NamedTuple):
    """MiB on the rank that needs most."""

    held: float  # allocated after a training step
    loading: float  # peak resident size while loading, over what then stays
    saving: float  # peak resident size while saving, over that before


def write_model(folder: Path, hidden_size: int, layers: int) -> None:
    """A Llama that is almost all layers. Every rank calls this."""
    sizes = {"hidden_size": hidden_size, "intermediate_size": 3 * hidden_size, "num_hidden_layers": layers}
    config = AutoConfig.for_model("llama", vocab_size=64, num_attention_heads=16, num_key_value_heads=4, **sizes)
    folder.mkdir(parents=True, exist_ok=True)
    MegatronModel(folder, config, mixed_precision="bf16", load_weights=False).save(str(folder))


class _HeapSummary(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in ("a", "b", "c", "d", "mapped", "e", "f", "in_use", "g", "h")]


def _allocated() -> float:
    """What malloc has handed out, as `memory_allocated` would count on a GPU: its free lists are left out."""
    gc.collect()
    summarize = ctypes.CDLL(None).mallinfo2
    summarize.restype = _HeapSummary
    heap = summarize()
    return (heap.in_use + heap.mapped) / 2**20


def _resident() -> list[float]:
    return [size / 2**20 for size in resident_bytes()]


def _train_and_save(folder: Path, mesh: DeviceMesh, lora: bool, output: Path) -> Memory:
    start, _ = _allocated(), _resident()
    model = MegatronModel(folder, device_mesh=mesh, mixed_precision="bf16")
    loaded, loading_peak = _resident()
    if lora:
        model.add_adapter_to_model("default", {"r": 8, "target_modules": "all-linear"})
    model.forward_backward(inputs=_ROWS)
    model.clip_grad_and_step()
    held, (trained, _) = _allocated() - start, _resident()
    model.save("memory", output, save_optimizer=not lora, merge_lora=lora)
    return Memory(held, loading_peak - loaded, _resident()[1] - trained)


def measure(folder: Path, mesh: DeviceMesh, lora: bool) -> Memory:
    """`folder` holds `small` and `large` models. The small one goes first, to load code that is not the model's."""
    _train_and_save(folder / "small", mesh, lora, folder)
    own = _train_and_save(folder / "large", mesh, lora, folder)
    return Memory(*map(max, zip(*gather_values(own, host_world()), strict=True)))


def write_models(folder: Path, hidden_size: int = 1024, layers: int = 8) -> None:
    write_model(folder / "small", 64, layers)
    write_model(folder / "large", hidden_size, layers)


def main(folder: Path, axis: str, mode: str) -> None:
    if not (folder / "large").exists():
        write_models(folder)
    memory = measure(folder, DeviceMesh.from_sizes(**{f"{axis}_size": world_size()}), lora=mode == "lora")  # type: ignore[arg-type]
    if is_master():
        print(
            f"{axis}{world_size()} {mode}:",
            ", ".join(f"{name} {mib:.0f} MiB" for name, mib in memory._asdict().items()),
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
