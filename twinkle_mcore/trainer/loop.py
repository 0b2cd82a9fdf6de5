"""The one training loop. What is learned is the task's business; steps, logs, evaluation and saving are the loop's."""

import itertools
import math
import time
from dataclasses import dataclass
from fractions import Fraction

from twinkle_mcore.dataloader import DataLoader
from twinkle_mcore.model import TwinkleModel
from twinkle_mcore.runtime.groups import on_first_rank
from twinkle_mcore.runtime.log import get_logger
from twinkle_mcore.trainer.hardware import HardwareUse
from twinkle_mcore.trainer.journal import Journal
from twinkle_mcore.trainer.progress import progress
from twinkle_mcore.trainer.recipe import Recipe
from twinkle_mcore.trainer.run_folder import Row, headline
from twinkle_mcore.trainer.stopping import StopRequest
from twinkle_mcore.trainer.task import Task

# The model's metrics under their names in metrics.jsonl.
_LOGGED = {
    "grad_norm": "grad_norm",
    "learning rate": "learning_rate",
    "tokens": "tokens",
    "shared tokens": "shared_tokens",
    "tokens/s": "tokens_per_second",
    **{name: name for name in ("expert_load_max", "expert_load_min", "idle_experts", "aux_loss")},
}
# A CPU would take long over the worst case, and the system, not torch, ends a process that is out of memory there.
_TRIED_FIRST = ("cuda", "npu")


@dataclass(frozen=True, kw_only=True)
class Timetable:
    steps: int
    eval_every: int | None = None
    save_every: int | None = None
    keep: int = 2

    def is_due(self, interval: int | None, step: int) -> bool:
        return interval is not None and (step % interval == 0 or step == self.steps)


def steps_in(epochs: float, loader: DataLoader) -> int:
    return math.ceil(Fraction(str(epochs)) * len(loader))  # As floats, 1.1 x 50 is over 55.


class Trainer:
    def __init__(
        self, model: TwinkleModel, loader: DataLoader, task: Task, recipe: Recipe, times: Timetable, journal: Journal
    ) -> None:
        self._model, self._loader, self._task = model, loader, task
        self._recipe, self._times, self._journal, self._run = recipe, times, journal, journal.run
        self._batches = (batch for _ in itertools.count() for batch in loader)
        self.step = 0
        self._saved_best: int | None = None  # the journal's best, once its checkpoint has been started
        recipe.apply(model, times.steps)
        get_logger().info("Training for %d steps.\n%s", times.steps, model.get_train_configs())
        if model.device.type in _TRIED_FIRST:
            model.check_memory(task.heaviest_lengths(loader))
        self._hardware = HardwareUse(model.device, model.dtype)

    def resume(self, step: int) -> None:
        position = self._model.resume_from_checkpoint(self._run.checkpoint(step))
        self._loader.resume_from_checkpoint(position["consumed_train_samples"])
        self.step = step
        get_logger().info("Resumed from %s.", self._run.checkpoint(step))

    def train(self, stop: StopRequest | None = None) -> str | None:
        """Run to the end and save the result, or save a checkpoint and return what asked for the stop."""
        with self._journal.opened(self.step):
            self._saved_best = self._journal.best.step
            stopped_by = self._run_steps(stop)
            if not stopped_by:
                self._model.save(str(self._run.path.resolve()))
                self._journal.record_finish(self.step)
        loss, best = self._journal.best
        if best is not None:
            get_logger().info("The lowest evaluation loss, %.4f, is that of %s.", loss, self._run.checkpoint(best))
        return stopped_by

    def _run_steps(self, stop: StopRequest | None) -> str | None:
        times, first_step, skipped, stopped_by = self._times, self.step, 0, None
        with progress(first_step, times.steps) as show:
            self._restart_clock()
            while self.step < times.steps and not stopped_by:
                row = self._take_step()
                skipped += row["skipped"]
                show(self.step, headline(row), row[headline(row)], row["tokens_per_second"])
                if self._journal.best.step == self.step - 1:
                    self._finish_saving()  # so that the link to the best is not left behind until the next save
                if times.is_due(times.eval_every, self.step):
                    row |= self._evaluate()
                self._journal.log(row)
                stopped_by = stop.reason() if stop and self.step < times.steps else None
                if stopped_by or self._journal.best.step == self.step or times.is_due(times.save_every, self.step):
                    self._start_saving()
            self._finish_saving()
        if skipped:
            get_logger().warning("%d of %d steps were skipped.", skipped, self.step - first_step)
        if skipped == times.steps:
            raise ValueError(f"Every step was skipped, so nothing was learned. {self._task.advice_if_all_skipped}")
        return stopped_by

    def _take_step(self) -> Row:
        epoch = self._loader.epoch
        results = self._task.add_gradients(next(self._batches), self.step + 1)
        self._model.clip_grad_and_step(self._recipe.max_grad_norm)
        self.step += 1
        metrics = self._model.calculate_metric(is_training=True)
        names = {**self._task.logged, **_LOGGED}
        logged = {name: metrics[theirs] for theirs, name in names.items() if theirs in metrics}
        logged |= self._hardware.read(metrics["flops/s"])
        skipped = bool(metrics["skipped steps"])
        return {"step": self.step, "epoch": epoch, **results, **logged, "skipped": skipped, "time": time.time()}

    def _evaluate(self) -> Row:
        scores = self._task.evaluate()
        get_logger().info("Step %d: evaluation %s %.4f.", self.step, headline(scores), scores[headline(scores)])
        self._restart_clock()
        return {f"eval_{name}": value for name, value in scores.items()}

    def _restart_clock(self) -> None:
        self._model.calculate_metric(is_training=True)

    def _start_saving(self) -> None:
        self._finish_saving()
        self._model.save(
            self._run.checkpoint(self.step).name,
            self._run.checkpoints,
            save_optimizer=True,
            consumed_train_samples=self._loader.get_state()["consumed_train_samples"],
            background=True,
        )
        self._saved_best = self._journal.best.step

    def _finish_saving(self) -> None:
        self._model.wait_for_save()
        on_first_rank(lambda: self._run.prune(self._times.keep, self._saved_best))
