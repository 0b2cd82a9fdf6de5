"""The commands' flags."""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from cyclopts import Parameter

from twinkle_mcore.runtime.checks import positive_int
from twinkle_mcore.runtime.mesh import DeviceMesh

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


@Parameter(name="*", group="Mesh and memory (ranks that are left over are data-parallel)")
@dataclass(frozen=True, kw_only=True)
class MeshSettings:
    tp: int = 1
    """Tensor-parallel ranks."""
    sp: bool = False
    """Megatron's sequence parallelism inside the TP group."""
    pp: int = 1
    """Pipeline stages."""
    vpp: int = 1
    """Interleaved chunks per pipeline stage."""
    cp: int = 1
    """Context-parallel ranks."""
    ep: int = 1
    """Expert-parallel ranks, for models with experts."""
    etp: int = 1
    """Tensor-parallel ranks inside each expert."""
    fsdp: int = 1
    """Ranks that shard the weights, as well as the data."""
    recompute: Literal["auto", "none", "selective", "full"] = "auto"
    """Recompute activations. auto does so only when they would not fit."""
    offload_optimizer: bool = False
    """Keep master weights and optimizer state in host memory."""
    device: Literal["cuda", "npu", "cpu"] | None = None
    """By default, the best one present."""
    timeout: float = 1800
    """Seconds to wait for a rank that makes no progress."""

    def mesh(self) -> DeviceMesh:
        sizes: dict[str, Any] = {
            f"{axis}_size": positive_int(f"--{axis}", getattr(self, axis))
            for axis in ("tp", "pp", "vpp", "cp", "ep", "etp", "fsdp")
        }
        return DeviceMesh.from_sizes(dp_size=None, sequence_parallel=self.sp, device_type=self.device, **sizes)

    def model_options(self) -> dict[str, Any]:
        granularity = None if self.recompute == "none" else self.recompute
        return {"recompute_granularity": granularity, "offload_optimizer": self.offload_optimizer}


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class TrainSettings:
    model: str
    """A local folder, a Hugging Face id, hf://id or ms://id."""
    data: str
    """A JSONL file of `messages` or `question` and `answer` rows."""
    output: Path
    """The folder for the result, metrics.jsonl and checkpoints."""
    steps: int | None = None
    """Optimizer steps to run, in place of --epochs."""
    epochs: int | None = None
    """Passes over the data. Default: 1."""
    lr: float | None = None
    """Peak learning rate. Default: 2e-4, or 1e-5 with --full."""
    batch_size: int = 8
    """Samples per step, over all ranks."""
    lora_rank: int | None = None
    """LoRA on every linear layer, with alpha four times the rank. Default: 8."""
    lora_dropout: float = 0.0
    """Dropout on the inputs of LoRA."""
    full: bool = False
    """Train all the weights, in place of LoRA."""
    max_length: int = 8192
    """A longer chat is an error."""
    precision: Literal["auto", "bf16", "fp16", "fp8", "no"] = "auto"
    """What the model computes in; `no` is fp32, and `fp8` needs Transformer Engine."""
    seed: int = 42
    """For the data order, the adapter's initial weights and dropout."""
    save_every: int | None = None
    """Write a resumable checkpoint after this many steps, in the background."""
    keep: int = 2
    """How many of the newest checkpoints stay."""
    max_time: str | None = None
    """Save and stop after this long: 90s, 30m, 4h or 3:50:00."""
    resume: bool = False
    """Go on from the newest checkpoint in --output, or start if there is none."""
    overwrite: bool = False
    """Delete an earlier run in --output."""
    parallel: MeshSettings = field(default_factory=MeshSettings)

    def check(self) -> None:
        for first, second in (("steps", "epochs"), ("lora_rank", "full"), ("resume", "overwrite")):
            if all(getattr(self, name) is not None and getattr(self, name) is not False for name in (first, second)):
                raise ValueError(f"Give {flag(first)} or {flag(second)}, not both.")
        for name in ("steps", "epochs", "batch_size", "lora_rank", "max_length", "save_every", "keep"):
            if getattr(self, name) is not None:
                positive_int(flag(name), getattr(self, name))
        if not 0 < self.learning_rate < math.inf:
            raise ValueError(f"--lr must be above 0, not {self.lr}.")
        if not 0 <= self.lora_dropout < 1 or (self.full and self.lora_dropout):
            raise ValueError("--lora-dropout must be at least 0 and below 1, and does not go with --full.")
        self.time_limit()

    @property
    def learning_rate(self) -> float:
        return (1e-5 if self.full else 2e-4) if self.lr is None else self.lr

    @property
    def rank(self) -> int | None:
        return None if self.full else self.lora_rank or 8

    def time_limit(self) -> float:
        if self.max_time is None:
            return math.inf
        if clock := re.fullmatch(r"(\d+):(\d\d):(\d\d)", self.max_time):
            return 3600 * int(clock[1]) + 60 * int(clock[2]) + int(clock[3])
        if amount := re.fullmatch(r"(\d+(?:\.\d+)?)([smhd]?)", self.max_time):
            return float(amount[1]) * _SECONDS[amount[2]]
        raise ValueError(f"--max-time {self.max_time!r} is not a duration such as 90s, 30m, 4h or 3:50:00.")


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class VerifySettings:
    model: str
    """The model whose architecture to check. Only its config is read."""
    workdir: Path = Path()
    """Where to put temporary files. Every node must see it."""
    parallel: MeshSettings = field(default_factory=MeshSettings)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
