"""The flags of `doctor` and `bench`."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

Names = Annotated[tuple[str, ...], Parameter(consume_multiple=True)]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class DeviceSettings:
    device: Literal["cuda", "npu", "cpu"] | None = None
    """By default, the best one present."""
    dtype: Literal["fp32", "bf16", "fp16"] | None = None
    """By default, the one that training would use there."""

    @property
    def mixed_precision(self) -> str:
        return "no" if self.dtype == "fp32" else self.dtype or "auto"


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class BenchSettings(DeviceSettings):
    size: Names = ()
    """tiny, small, medium or large. By default small, and medium on a CPU or large elsewhere."""
    only: Names = ()
    """The contenders to run, such as twinkle, eager, compiled or liger."""
    seconds: float = 0.5
    """How long to repeat each pass."""
    time_limit: float = 900
    """Seconds after which a contender counts as failed."""
    json: Path | None = None
    """Write the results here, after each contender."""
    plot: Path | None = None
    """Draw the results here, as PNG, SVG or PDF. Needs matplotlib."""

    def __post_init__(self) -> None:
        if not (0 <= self.seconds < math.inf and 0 < self.time_limit <= 86400):
            raise ValueError("--seconds must be 0 or more, and --time-limit above 0 and at most a day.")
        for file in (self.json, self.plot):
            if file and (file.is_dir() or not file.parent.is_dir()):
                raise ValueError(f"{file} must be a file in a folder that exists.")
        if self.plot and self.plot.suffix not in (".png", ".svg", ".pdf"):
            raise ValueError(f"--plot must end in .png, .svg or .pdf, not {self.plot.name}.")
