"""The checks of `twinkle-mcore verify`. Every rank runs them; the first computes the reference."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig
from transformers import PreTrainedConfig

from twinkle_mcore.model import MegatronModel
from twinkle_mcore.runtime.device import PRECISIONS
from twinkle_mcore.runtime.groups import on_first_rank
from twinkle_mcore.verify import compare, fixtures, oracle

RESUME_TOLERANCE = 1e-5
_LORA = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"}
# Adam turns rounding in near-zero gradients into full-sized updates unless eps is large.
ADAM: dict[str, Any] = {"lr": 1e-2, "eps": 1e-3}


@dataclass(frozen=True)
class Check:
    name: str
    error: float
    limit: float
    worst: list[tuple[str, float]]

    @classmethod
    def of(cls, name: str, errors: Mapping[str, float], limit: float) -> "Check":
        return cls(name, max(errors.values()), limit, compare.worst(errors))

    @property
    def passed(self) -> bool:
        return self.error <= self.limit


@dataclass(frozen=True)
class Subject:
    """A saved model, and the adapter to train on it; without one, all of it is trained."""

    base: Path
    adapter: Path | None
    calls: list[list[fixtures.Row]]

    @property
    def rows(self) -> list[fixtures.Row]:
        return [row for call in self.calls for row in call]

    def build(self, precision: str = "no", **options: Any) -> MegatronModel:
        model = MegatronModel(self.base, mixed_precision=precision, **options)
        if self.adapter is not None:
            model.add_adapter_to_model("default", self.adapter)
        model.set_optimizer("AdamW", **ADAM)
        return model

    def reference(self, dtype: torch.dtype = torch.float32) -> oracle.Outcome:
        return on_first_rank(
            lambda: oracle.reference_outcome(oracle.load_reference(self.base, self.adapter, dtype), self.rows)
        )


def check_exact(subject: Subject, model: MegatronModel, exact: oracle.Outcome) -> Check:
    errors = compare.outcome_errors(compare.model_outcome(model, subject.calls), exact)
    norm = model.clip_grad_norm() or 0.0
    errors["gradient norm"] = abs(norm - exact.gradient_norm) / exact.gradient_norm
    return Check.of("fp32 log-probs and gradients", errors, compare.FP32_TOLERANCE)


def check_low_precision(subject: Subject, precision: str, exact: oracle.Outcome, **options: Any) -> Check:
    actual = compare.model_outcome(subject.build(precision, **options), subject.calls)
    limit = compare.LOW_PRECISION_FACTOR * compare.overall_gradient_error(
        subject.reference(PRECISIONS[precision]), exact
    )
    worst = compare.worst(compare.tensor_errors(actual.gradients, exact.gradients))
    return Check(f"{precision} gradients", compare.overall_gradient_error(actual, exact), limit, worst)


def check_resume(subject: Subject, model: MegatronModel, folder: Path, **options: Any) -> Check:
    """`model` has gradients. It steps, is saved, and steps again beside a model resumed from that save."""
    model.clip_grad_and_step()
    resumed = subject.build(**options)
    model.save("resume", folder, save_optimizer=True)
    resumed.resume_from_checkpoint(folder / "resume")
    for trainer in (model, resumed):
        trainer.forward_backward(inputs=compare.own_share(trainer, subject.calls[0]))
        trainer.clip_grad_and_step()
    errors = compare.tensor_errors(resumed.get_state_dict(), model.get_state_dict())
    return Check.of("weights after save and resume", errors, RESUME_TOLERANCE)


def check_export(subject: Subject, model: MegatronModel, folder: Path) -> Check:
    logps = compare.all_logps(model, model.forward_only(inputs=compare.own_share(model, subject.rows))["logps"])
    model.save("model", folder, merge_lora=True)
    exports: dict[str, tuple[Path, ...]] = {"whole model": (folder / "model",)}
    if subject.adapter is not None:
        model.save("adapter", folder)
        exports["adapter"] = subject.base, folder / "adapter"

    def reloaded_error(paths: tuple[Any, ...]) -> float:
        reference = oracle.load_reference(*paths)
        return compare.logp_error([oracle.row_logps(reference, row).detach() for row in subject.rows], logps)

    errors = on_first_rank(lambda: {name: reloaded_error(paths) for name, paths in exports.items()})
    return Check.of("log-probs of the export in transformers", errors, compare.FP32_TOLERANCE)


def run_checks(
    config: PreTrainedConfig, folder: Path, low_precision: str, **options: Any
) -> Iterator[tuple[str, Check]]:
    """`folder` must be visible to every rank."""
    base = on_first_rank(lambda: fixtures.write_random_model(config, folder / "base"))
    adapter = on_first_rank(lambda: fixtures.write_random_adapter(base, LoraConfig(**_LORA), folder / "lora"))
    vocab_size = config.get_text_config().vocab_size
    calls = [*fixtures.uneven_calls(vocab_size), fixtures.branching_rows(vocab_size)]
    for mode, trained in (("LoRA", adapter), ("full", None)):
        subject = Subject(base, trained, calls)
        exact, model = subject.reference(), subject.build(**options)
        yield mode, check_exact(subject, model, exact)
        yield mode, check_low_precision(subject, low_precision, exact, **options)
        yield mode, check_resume(subject, model, folder / mode, **options)
        yield mode, check_export(subject, model, folder / mode)
