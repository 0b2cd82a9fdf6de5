import math
from dataclasses import dataclass, field
from typing import Literal

from cyclopts import Parameter

from twinkle_mcore.cli.app import app
from twinkle_mcore.cli.settings import flag
from twinkle_mcore.cli.train_settings import TuningSettings
from twinkle_mcore.runtime.checks import positive_int

_MOST = {"gpus": 2**12, "batch_size": 2**16, "seq_len": 2**24}


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class PlanSettings:
    model: str
    """A local folder or a hub id. Only its config is read."""
    gpus: int
    """Devices in the whole job."""
    gpu_memory: float
    """GiB on each."""
    seq_len: int
    """Tokens in the longest sample."""
    gpus_per_node: int = 8
    """Devices with fast links between them."""
    batch_size: int | None = None
    """Samples per step, over all ranks. Default: 8 for each device."""
    precision: Literal["bf16", "fp16", "no"] = "bf16"
    """What the model computes in; `no` is fp32."""
    offload_optimizer: bool = False
    """Keep master weights and optimizer state in host memory."""
    top: int = 8
    """How many meshes to show."""
    tuning: TuningSettings = field(default_factory=TuningSettings)

    def check(self) -> None:
        for name in ("gpus", "seq_len", "gpus_per_node", "batch_size", "top"):
            value = getattr(self, name)
            if value is not None and positive_int(flag(name), value) > _MOST.get(name, math.inf):
                raise ValueError(f"{flag(name)} must be at most {_MOST[name]}, not {value}.")
        if not 0 < self.gpu_memory < math.inf:
            raise ValueError(f"--gpu-memory must be above 0, not {self.gpu_memory}.")
        self.tuning.lora()


@app.command
def plan(settings: PlanSettings) -> None:
    """Rank the meshes on which a model fits, with the memory that a rank needs on each."""
    settings.check()

    from twinkle_mcore.cli.planning import run_planning

    run_planning(settings)
