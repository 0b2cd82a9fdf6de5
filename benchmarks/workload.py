"""What every contender trains on, and the meter that times it."""

import resource
import sys
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from twinkle_kernels.prefixes import sorted_prefixes
from twinkle_mcore.data_format import IGNORE_INDEX
from twinkle_mcore.runtime.device import compute_dtype

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WARM_UP_STEPS = 2
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPE = compute_dtype("auto", DEVICE)  # Emulated bf16 would slow the peers far more than us.

Sample = dict[str, list[int]]


@dataclass
class Workload:
    """`steps` holds each step's samples as `input_ids` and shifted `labels`; the first ones are the warm-up."""

    name: str
    model_folder: str
    steps: list[list[Sample]]
    lora_rank: int = 8
    lora_alpha: int = 32
    learning_rate: float = 1e-4
    peer_batch: int = 1
    """Samples in a micro-batch of the tuned, compiled and Liger peers."""
    peer_experts: str | None = None
    """transformers' `experts_implementation`, for a model with experts."""
    dpo_beta: float | None = None
    """If set, the loss is DPO, and the samples alternate chosen and rejected."""

    @property
    def timed_samples(self) -> list[Sample]:
        return [sample for step in self.steps[WARM_UP_STEPS:] for sample in step]

    @property
    def timed_tokens(self) -> int:
        return sum(len(sample["input_ids"]) for sample in self.timed_samples)

    @property
    def distinct_timed_tokens(self) -> int:
        """Those that samples of a step begin with alike count once."""
        steps = ([sample["input_ids"] for sample in step] for step in self.steps[WARM_UP_STEPS:])
        shared = (sorted_prefixes(np.concatenate(ids)[:, None], list(map(len, ids)))[1] for ids in steps)
        return self.timed_tokens - sum(map(sum, shared))


def count_labels(samples: list[Sample]) -> int:
    return sum(label != IGNORE_INDEX for sample in samples for label in sample["labels"])


def now() -> float:
    """The time once the device has finished its queued work."""
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


class Meter:
    """A contender reports to this after each optimizer step."""

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._losses: list[float] = []
        self._times: list[float] = []

    def step_done(self, loss: float) -> None:
        self._times.append(now())
        self._losses.append(loss)

    def result(self) -> dict[str, Any]:
        if len(self._times) != len(self._workload.steps):
            raise RuntimeError(f"The contender took {len(self._times)} of {len(self._workload.steps)} steps.")
        return {
            "tokens_per_second": self._workload.timed_tokens / (self._times[-1] - self._times[WARM_UP_STEPS - 1]),
            "peak_mib": _peak_bytes() / 2**20,
            "first_loss": self._losses[0],
            "last_loss": self._losses[-1],
        }


def _peak_bytes() -> int:
    if DEVICE.type == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
