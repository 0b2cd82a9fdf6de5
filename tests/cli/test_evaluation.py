"""Evaluation while training, and `twinkle-mcore eval`."""

import json
import math
import shutil

import pytest
import torch

from tests.cli.helpers import refusal, rows_of, run
from tests.support.commands import SAMPLE, logged, start, succeed, train_flags
from tests.support.models import chat_model_folder
from twinkle_mcore.template import Template
from twinkle_mcore.trainer.supervised import Supervised
from twinkle_mcore.verify import oracle

LINES = SAMPLE.read_text().splitlines()
EXACT = ["--precision", "no"]


def scores(capsys, model, *flags):
    capsys.readouterr()
    run("eval", "--model", model, *EXACT, *flags)
    return json.loads(capsys.readouterr().out)


def reference_scores(lines, *model):
    reference, losses, correct = oracle.load_reference(*model), [], 0
    with torch.no_grad():
        for row in Template(chat_model_folder()).batch_encode(map(json.loads, lines)):
            logits, labels = reference(torch.tensor([row["input_ids"]])).logits[0], torch.tensor(row["labels"])
            losses += torch.nn.functional.cross_entropy(logits, labels, reduction="none")[labels >= 0].tolist()
            correct += int((logits.argmax(-1) == labels).sum())
    loss = sum(losses) / len(losses)
    values = {"loss": loss, "perplexity": math.exp(loss), "accuracy": correct / len(losses), "tokens": len(losses)}
    return pytest.approx(values | {"samples": len(lines)}, rel=1e-4)


def evaluations(output):
    return {row["step"]: row["eval_loss"] for row in rows_of(output) if "eval_loss" in row}


def test_scores_equal_those_of_transformers_and_peft_and_training_is_undisturbed(tmp_path, capsys):
    held, output = tmp_path / "held.jsonl", tmp_path / "run"
    held.write_text("\n".join(LINES[:5]))
    flags = ["--steps", 5, "--lr", 1e-2, "--lora-dropout", 0.1, *EXACT]
    run(*train_flags(tmp_path / "plain", *flags))
    run(*train_flags(output, *flags, "--eval-data", held, "--eval-every", 2))
    assert logged(output) == logged(tmp_path / "plain") and list(evaluations(output)) == [2, 4, 5]
    expected = reference_scores(LINES[:5], chat_model_folder(), output)
    assert scores(capsys, output, "--data", held) == expected
    last = {name.removeprefix("eval_"): value for name, value in rows_of(output)[-1].items() if "eval_" in name}
    assert last | {"samples": 5} == expected
    assert scores(capsys, chat_model_folder(), "--data", held) == reference_scores(LINES[:5], chat_model_folder())
    on_a_mesh = succeed(start("eval", "--model", output, "--data", held, "--pp", 2, *EXACT, ranks=4))
    assert json.loads(on_a_mesh.splitlines()[-1]) == expected


def test_held_out_rows_are_not_trained_on_and_eval_finds_them_again(tmp_path, capsys):
    run(*train_flags(tmp_path, "--hold-out", 0.25, "--epochs", 2, "--batch-size", 24, "--full", *EXACT))
    assert list(evaluations(tmp_path)) == [2, 4]
    again = scores(capsys, tmp_path, "--data", SAMPLE, "--hold-out", 0.25)
    assert again["samples"] == 16 and again["loss"] == pytest.approx(evaluations(tmp_path)[4], rel=1e-5)


def test_a_named_split_of_a_folder(tmp_path):
    (data := tmp_path / "data").mkdir()
    (data / "train.jsonl").write_text("\n".join(LINES[:8]))
    (data / "validation.jsonl").write_text("\n".join(LINES[8:11]))
    (extra := tmp_path / "old-validation.jsonl").write_text(LINES[11])  # trained on, so never evaluated on
    flags = ["--data", extra, "--eval-split", "validation", "--steps", 1]
    run(*train_flags(tmp_path / "run", *flags, *EXACT, data=data))
    expected = reference_scores(LINES[8:11], chat_model_folder(), tmp_path / "run").expected["loss"]
    assert evaluations(tmp_path / "run") == {1: pytest.approx(expected, rel=1e-4)}


def test_the_best_checkpoint_outlives_pruning_and_resuming(tmp_path, monkeypatch, capsys):
    losses = iter([3.0, 1.0, math.nan, 2.0, 1.5, 1.0, 0.5, 4.0])
    monkeypatch.setattr(Supervised, "evaluate", lambda self: {"loss": next(losses)})
    flags = ["--hold-out", 4, "--eval-every", 1, "--save-every", 1, "--keep", 1, "--batch-size", 2, "--resume"]
    for steps, best in ((4, 2), (6, 2), (8, 7)):
        run(*train_flags(tmp_path, *flags, "--steps", steps))
        kept = {path.name for path in (tmp_path / "checkpoints").iterdir()}
        assert kept == {"best", f"step-{best}", f"step-{steps}"}
        assert (tmp_path / "checkpoints/best").resolve().name == f"step-{best}"
    assert "--hold-out" in refusal(capsys, *train_flags(tmp_path, "--batch-size", 2, "--resume"))
    shutil.rmtree(tmp_path / "checkpoints/step-8")
    assert "kept no checkpoint" in refusal(capsys, *train_flags(tmp_path, *flags, "--steps", 9))
    run(*train_flags(tmp_path, "--steps", 1, "--overwrite"))
    assert not list((tmp_path / "checkpoints").iterdir())


def test_what_cannot_be_scored(tmp_path, capsys):
    run(*train_flags(tmp_path, "--steps", 3, "--max-time", "0s"))
    assert "checkpoints/step-1" in refusal(capsys, "eval", "--model", tmp_path, "--data", SAMPLE)
    assert "--base" in refusal(capsys, "eval", "--model", chat_model_folder(), "--base", tmp_path, "--data", SAMPLE)
