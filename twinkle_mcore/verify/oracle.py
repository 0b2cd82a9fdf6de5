"""The reference: Hugging Face + PEFT in one process, one sample at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor

from twinkle_mcore.data_format import IGNORE_INDEX
from twinkle_mcore.verify.fixtures import Row, load_model


@dataclass(frozen=True)
class Outcome:
    """Log-probs by sample, and the gradient of the mean loss per label by tensor."""

    logps: list[Tensor]
    gradients: dict[str, Tensor]

    @property
    def gradient_norm(self) -> float:
        return float(torch.stack([gradient.norm() for gradient in self.gradients.values()]).norm())


def load_reference(model: Path | str, adapter: Path | str | None = None, dtype: torch.dtype = torch.float32) -> Any:
    loaded = load_model(model, dtype)
    if adapter is not None:
        loaded = PeftModel.from_pretrained(loaded, str(adapter), is_trainable=True)
    return loaded.eval()


def row_logps(reference: Any, row: Row, temperature: float = 1.0) -> Tensor:
    logits = reference(input_ids=torch.tensor([row["input_ids"]]), use_cache=False).logits[0]
    # In fp64: over a real vocabulary, torch's fp32 softmax alone can put an error of 2e-4 into a gradient.
    scaled = logits.double() / temperature
    return -torch.nn.functional.cross_entropy(scaled, torch.tensor(row["labels"]), reduction="none").float()


def trained_tensors(reference: Any) -> dict[str, Tensor]:
    """Under the names that they have in saved files."""
    return {
        name.replace(".modules_to_save.default", "").replace(".default", ""): parameter
        for name, parameter in reference.named_parameters()
        if parameter.requires_grad
    }


def reference_outcome(reference: Any, rows: Sequence[Row], temperature: float = 1.0) -> Outcome:
    reference.zero_grad()
    labels = sum(label != IGNORE_INDEX for row in rows for label in row["labels"])
    logps = []
    for row in rows:
        own = row_logps(reference, row, temperature)
        (-own.sum() / labels).backward()
        logps.append(own.detach())
    gradients = {name: tensor.grad for name, tensor in trained_tensors(reference).items()}
    return Outcome(
        logps, {name: gradient.float().clone() for name, gradient in gradients.items() if gradient is not None}
    )
