"""The training loop of `twinkle-mcore train`, over the public API."""

import itertools
from typing import Any

from twinkle_mcore.cli.progress import progress
from twinkle_mcore.cli.run_folder import RunFolder
from twinkle_mcore.cli.settings import TrainSettings
from twinkle_mcore.cli.stopping import StopRequest
from twinkle_mcore.dataloader import DataLoader
from twinkle_mcore.dataset import Dataset, DatasetMeta
from twinkle_mcore.model import MegatronModel
from twinkle_mcore.runtime.groups import on_first_rank
from twinkle_mcore.runtime.launcher import is_master
from twinkle_mcore.runtime.log import get_logger

_WARMUP_SHARE = 0.05


def train(settings: TrainSettings, run: RunFolder, identity: dict[str, Any], finished: int, deadline: float) -> None:
    loader = _load_data(settings)
    total = settings.steps or (settings.epochs or 1) * len(loader)
    if finished >= total:
        get_logger().info("The run in %s has already finished its %d steps.", run.path, finished)
        return
    saved = run.saved_steps() if settings.resume else []
    if finished and not saved:
        raise ValueError(f"The run in {run.path} has finished and kept no checkpoint (see --save-every) to go on from.")
    model = _load_model(settings, total)
    step = saved[-1] if saved else 0
    if step:
        loader.resume_from_checkpoint(model.resume_from_checkpoint(run.checkpoint(step))["consumed_train_samples"])
        get_logger().info("Resumed from %s.", run.checkpoint(step))
    on_first_rank(lambda: run.start(identity, step, settings.overwrite))
    step, stopped_by = _run_steps(model, loader, run, settings, step, total, deadline)
    if stopped_by:
        get_logger().info("Stopped by %s and saved %s. Pass --resume to go on.", stopped_by, run.checkpoint(step))
        return
    model.save(str(run.path.resolve()))
    on_first_rank(lambda: run.record(identity, finished_steps=step))
    get_logger().info("Saved the %s in %s.", "model" if settings.full else "adapter", run.path)


def _load_data(settings: TrainSettings) -> DataLoader:
    dataset = Dataset(DatasetMeta(settings.data))
    dataset.set_template("Template", model_id=settings.model, max_length=settings.max_length)
    dataset.encode()
    # No last batch is dropped, so every mesh trains on the same rows.
    return DataLoader(dataset, batch_size=settings.batch_size, min_batch_size=1, shuffle=True)


def _load_model(settings: TrainSettings, steps: int) -> MegatronModel:
    model = MegatronModel(settings.model, mixed_precision=settings.precision, **settings.parallel.model_options())
    if settings.rank is not None:
        lora = {"r": settings.rank, "lora_alpha": 4 * settings.rank, "lora_dropout": settings.lora_dropout}
        model.add_adapter_to_model("default", {**lora, "target_modules": "all-linear"})
    model.set_optimizer("AdamW", lr=settings.learning_rate)
    model.set_lr_scheduler(
        "CosineWarmupScheduler", num_warmup_steps=int(_WARMUP_SHARE * steps), num_training_steps=steps
    )
    get_logger().info("Training for %d steps.\n%s", steps, model.get_train_configs())
    return model


def _run_steps(
    model: MegatronModel,
    loader: DataLoader,
    run: RunFolder,
    settings: TrainSettings,
    step: int,
    total: int,
    deadline: float,
) -> tuple[int, str | None]:
    """Returns the step reached, and what stopped the run if it did not finish."""

    def finish_saving() -> None:
        model.wait_for_save()
        on_first_rank(lambda: run.prune(settings.keep))

    stop, stopped_by, first_step, skipped = StopRequest(deadline), None, step, 0
    batches = (batch for _ in itertools.count() for batch in loader)
    with stop.listening(), progress(step, total) as show:
        model.calculate_metric(is_training=True)  # starts the clock
        while step < total and not stopped_by:
            epoch, batch = loader.epoch, next(batches)
            loss = model.forward_backward(inputs=batch, labels_shifted=True)["loss"]
            model.clip_grad_and_step()
            step, metrics = step + 1, model.calculate_metric(is_training=True)
            skipped += metrics["skipped steps"]
            if is_master():
                run.log(_metrics_row(step, epoch, loss, metrics))
            show(step, loss, metrics["tokens/s"])
            stopped_by = stop.reason() if step < total else None
            if stopped_by or (settings.save_every and (step % settings.save_every == 0 or step == total)):
                finish_saving()
                position = loader.get_state()["consumed_train_samples"]
                name = run.checkpoint(step).name
                model.save(name, run.checkpoints, save_optimizer=True, consumed_train_samples=position, background=True)
        finish_saving()
    if skipped:
        get_logger().warning("%d of %d steps were skipped.", skipped, step - first_step)
    if skipped == total:
        raise ValueError("Every step was skipped, so nothing was learned. Try another --precision.")
    return step, stopped_by


def _metrics_row(step: int, epoch: int, loss: float, metrics: dict[str, Any]) -> dict[str, Any]:
    return {
        "step": step,
        "epoch": epoch,
        "loss": loss,
        "grad_norm": metrics["grad_norm"],
        "learning_rate": metrics["learning rate"],
        "tokens": metrics["tokens"],
        "tokens_per_second": metrics["tokens/s"],
        "skipped": bool(metrics["skipped steps"]),
    }
