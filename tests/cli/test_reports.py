"""What a run reports: TensorBoard, wandb and the plot."""

import shutil
import sys
from types import SimpleNamespace

import pytest
from matplotlib.image import imread
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from tests.cli.helpers import refusal, rows_of, run
from tests.support.commands import logged, train_flags
from twinkle_mcore.trainer.plot import draw_loss
from twinkle_mcore.trainer.run_folder import RunFolder

FLAGS = ["--steps", 5, "--batch-size", 2, "--save-every", 2, "--keep", 3, "--hold-out", 2, "--resume"]


def rewind_to_step_2(output):
    """As if the run had been killed while it logged step 5, with its newest checkpoint not yet in place."""
    for step in (4, 5):
        shutil.rmtree(output / f"checkpoints/step-{step}")
    folder = RunFolder(output)
    folder.record(folder.read_record()["settings"], finished_steps=0)
    (output / "metrics.jsonl").write_bytes((output / "metrics.jsonl").read_bytes()[:-20])


def board(output, tag):
    files = (output / "reports/tensorboard").iterdir()
    events = (event for file in files for event in LegacyEventFileLoader(str(file)).Load())
    return [(event.step, value.simple_value) for event in events for value in event.summary.value if value.tag == tag]


def test_a_resumed_run_repeats_no_row_anywhere(tmp_path, offline_wandb, monkeypatch):
    import wandb

    sent, log = [], wandb.Run.log

    def recording_log(self, values, **options):
        sent.append((self.id, options["step"], values["train/loss"]))
        log(self, values, **options)

    monkeypatch.setattr(wandb.Run, "log", recording_log)
    flags = train_flags(tmp_path, *FLAGS, "--report-to", "wandb", "tensorboard")
    run(*flags)
    losses = logged(tmp_path)
    rewind_to_step_2(tmp_path)
    run(*flags)
    assert logged(tmp_path, "step") == [1, 2, 3, 4, 5] and logged(tmp_path) == losses
    assert board(tmp_path, "train/loss") == [(step, pytest.approx(loss)) for step, loss in enumerate(losses, 1)]
    assert board(tmp_path, "eval/loss") == [(5, pytest.approx(rows_of(tmp_path)[-1]["eval_loss"]))]
    assert sent == [(sent[0][0], step, loss) for step, loss in enumerate(losses, 1)]
    files = {path.name for path in tmp_path.glob("reports/wandb/offline-run-*/*.wandb")}
    assert files == {f"run-{sent[0][0]}.wandb"} and wandb.run is None
    assert imread(tmp_path / "loss.png").std() > 0
    run(*train_flags(tmp_path, "--steps", 1, "--overwrite"))
    assert not list((tmp_path / "reports").iterdir())


class WandbDouble:
    """An online run, whose server keeps the steps that reached it."""

    Error, run, offline = ConnectionError, None, False

    def __init__(self):
        self.steps, self.ids = [], set()

    def init(self, id, resume, **_):
        self.ids.add(id)
        return SimpleNamespace(
            offline=False,
            step=max(self.steps, default=-1) + 1,
            log=lambda values, step, commit: self.steps.append(step),
            finish=lambda exit_code: None,
        )


def test_rows_that_never_reached_the_server_are_sent_on_resuming(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", server := WandbDouble())
    run(*train_flags(tmp_path, *FLAGS, "--report-to", "wandb"))
    rewind_to_step_2(tmp_path)
    del server.steps[1:]
    run(*train_flags(tmp_path, *FLAGS, "--report-to", "wandb"))
    assert server.steps == [1, 2, 3, 4, 5] and len(server.ids) == 1


def test_a_missing_extra_is_named_before_anything_loads(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "twinkle-mcore[wandb]" in refusal(capsys, *train_flags(tmp_path / "run", "--report-to", "wandb"))


def test_a_long_run_with_gaps_is_drawn(tmp_path):
    rows = [{"step": n, "loss": None if n % 7 == 0 else 1 / n, "skipped": n % 11 == 0} for n in range(1, 500)]
    draw_loss(rows, tmp_path / "loss.png")
    assert imread(tmp_path / "loss.png").std() > 0
