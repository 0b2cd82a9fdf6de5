"""From `--task` and its flags to a task for the loop."""

from collections.abc import Mapping
from typing import Any

from twinkle_mcore.checkpoint_engine import CheckpointEngineManager
from twinkle_mcore.cli.train_settings import TrainSettings
from twinkle_mcore.data_format import SamplingParams
from twinkle_mcore.dataloader import DataLoader
from twinkle_mcore.dataset import Dataset
from twinkle_mcore.model import MegatronModel
from twinkle_mcore.sampler import TorchSampler
from twinkle_mcore.trainer.preference import Preference
from twinkle_mcore.trainer.reference import Reference
from twinkle_mcore.trainer.reinforcement import Reinforcement
from twinkle_mcore.trainer.rewards import RewardFunction
from twinkle_mcore.trainer.supervised import Distillation, Supervised
from twinkle_mcore.trainer.task import Task


def build_task(
    settings: TrainSettings,
    model: MegatronModel,
    dataset: Dataset,
    held_out: Dataset | None,
    rewards: Mapping[str, RewardFunction],
) -> Task:
    own = settings.objective.applied()

    def reference() -> Reference:
        return Reference(model, _frozen(settings, settings.model) if settings.tuning.full else None)

    def held_out_batches(size: int) -> DataLoader | None:
        return None if held_out is None else DataLoader(held_out, batch_size=size, min_batch_size=1)

    match settings.objective.task:
        case "dpo":
            return Preference(model, held_out_batches(settings.batch_size), reference, **own)
        case "grpo":
            assert dataset.template is not None
            sampler = TorchSampler(settings.model)
            CheckpointEngineManager(model, sampler)  # from here on the sampler follows the model's weights
            sampling = SamplingParams(
                max_tokens=own["max_completion_length"],
                seed=settings.seed,
                stop=dataset.template.stop_token_ids,
                temperature=own["temperature"],
                num_samples=own["num_generations"],
            )
            batches = held_out_batches(settings.batch_size * sampling.num_samples)
            loss: dict[str, Any] = {name: own[name] for name in ("loss_type", "beta")}
            return Reinforcement(model, batches, reference, sampler, sampling, rewards, **loss)
        case "gkd":
            try:
                teacher = _frozen(settings, own.pop("teacher"))
            except ValueError as error:
                raise ValueError(f"In --teacher: {error}") from error
            return Distillation(model, held_out, teacher=teacher, **own)
    return Supervised(model, held_out)


def _frozen(settings: TrainSettings, model_id: str) -> MegatronModel:
    options = settings.parallel.model_options()
    options["cuda_graphs"] = False  # a teacher may be of any family
    return MegatronModel(model_id, mixed_precision=settings.precision, requires_grad=False, **options)
