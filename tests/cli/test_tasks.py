"""`twinkle-mcore train --task`."""

import json
import math
import shutil
from itertools import batched

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from tests.cli.helpers import refusal, rows_of, run
from tests.support.commands import ROOT, SAMPLE, logged, start, succeed, train_flags
from tests.support.models import chat_model_folder
from twinkle_mcore.template import Template
from twinkle_mcore.trainer import loop
from twinkle_mcore.trainer.rewards import load_rewards
from twinkle_mcore.verify import oracle

PAIRS = [{"prompt": f"Is {n} a small number or not?", "chosen": "Yes.", "rejected": f"No, {n}."} for n in range(5)]
REWARDS = """
import os

from twinkle_mcore.reward import Reward

def letters(trajectories, ground_truths):
    assert set(ground_truths) == {"Yes."} and all(row["prompt"].startswith("Is") for row in trajectories)
    return [sum(" " <= character <= "~" for character in row["messages"][-1]["content"]) for row in trajectories]

def only_first(trajectories, ground_truths):
    earned = letters(trajectories, ground_truths)
    return [value * ("0" in row["prompt"]) for value, row in zip(earned, trajectories)]

def first_rank_only(trajectories, ground_truths):
    assert os.environ["RANK"] == "0"
    return letters(trajectories, ground_truths)

class One(Reward):
    def __call__(self, trajectories, ground_truths):
        return [1] * len(trajectories)

broken = lambda trajectories, ground_truths: 1 / 0
short = lambda trajectories, ground_truths: [1.0]
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("tasks")
    (made / "pairs.jsonl").write_text("\n".join(map(json.dumps, PAIRS)))
    (made / "rewards.py").write_text(REWARDS)
    return made


@pytest.fixture
def flags(folder):
    def flags_of(task, output, *more, rewards=("letters",)):
        own = {
            "dpo": [],
            "gkd": ["--teacher", chat_model_folder("llama")],
            "grpo": ["--max-completion-length", 4, "--reward", *(f"{folder}/rewards.py:{name}" for name in rewards)],
        }
        data = folder / "pairs.jsonl"
        return train_flags(output, "--task", task, "--precision", "no", "--warmup", 0, *own[task], *more, data=data)

    return flags_of


def encoded(*sides):
    turns = [(pair["prompt"], pair[side]) for pair in PAIRS for side in sides]
    chats = [[{"role": "user", "content": asked}, {"role": "assistant", "content": said}] for asked, said in turns]
    return Template(chat_model_folder()).batch_encode({"messages": chat} for chat in chats)


def weights(output):
    return {name: tensor for file in output.glob("*.safetensors") for name, tensor in load_file(file).items()}


def column(output, name):
    return [row.get(name) for row in rows_of(output)]


@torch.no_grad()
def dpo_margins(*trained):
    policy, reference = oracle.load_reference(*trained), oracle.load_reference(chat_model_folder())
    rows = encoded("chosen", "rejected")
    moved = [(oracle.row_logps(policy, row) - oracle.row_logps(reference, row)).sum() for row in rows]
    return torch.stack([chosen - rejected for chosen, rejected in batched(moved, 2)])


@pytest.mark.parametrize("full", [False, True])
def test_dpo_evaluates_what_transformers_then_measures(flags, folder, tmp_path, full):
    more = ["--beta", 0.05, "--steps", 2, "--batch-size", 3, "--lr", 1e-3, "--eval-data", folder / "pairs.jsonl"]
    run(*flags("dpo", tmp_path, *more, *["--full"] * full))
    first, last = rows_of(tmp_path)
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-5) and first["shared_tokens"] and last["margin"] > 0
    margins = 0.05 * dpo_margins(*[chat_model_folder()] * (not full), tmp_path)
    assert last["eval_loss"] == pytest.approx(-F.logsigmoid(margins).mean().item(), abs=1e-4)
    assert last["eval_margin"] == pytest.approx(margins.mean().item(), abs=1e-4) and last["eval_accuracy"] == 1


def test_a_preference_loss_without_a_reference(flags, tmp_path):
    run(*flags("dpo", tmp_path, "--loss-type", "simpo"))
    model = oracle.load_reference(chat_model_folder())
    rows = encoded("chosen", "rejected")
    means = torch.stack([oracle.row_logps(model, row).sum() / sum(row["completion_mask"]) for row in rows])
    assert logged(tmp_path) == pytest.approx([-F.logsigmoid(2.5 * (means[::2] - means[1::2]) - 0.5).mean().item()])


def test_a_two_term_loss_weighs_a_short_last_batch_by_its_pairs(flags, folder, tmp_path):
    more = ["--loss-type", "orpo", "--steps", 1, "--lr", 1e-12, "--eval-data", folder / "pairs.jsonl", "--batch-size"]
    losses = {}
    for size in (1, len(PAIRS) - 1):
        run(*flags("dpo", tmp_path / str(size), *more, size))
        (losses[size],) = column(tmp_path / str(size), "eval_loss")
    # Each batch's NLL is a mean over its tokens, so the two agree only roughly.
    assert losses[1] == pytest.approx(losses[len(PAIRS) - 1], rel=1e-3)


@torch.no_grad()
def forward_kl(*student):
    models, values = [oracle.load_reference(*student), oracle.load_reference(chat_model_folder("llama"))], []
    for row in encoded("chosen"):
        labelled, ids = torch.tensor(row["completion_mask"]).bool(), torch.tensor([row["input_ids"]])
        own, theirs = ((model(input_ids=ids).logits[0, labelled] / 2).log_softmax(1) for model in models)
        values.append(F.kl_div(own, theirs, log_target=True, reduction="none").sum(1))
    return torch.cat(values).mean().item()


def test_gkd_lowers_the_divergence_that_transformers_measures(flags, folder, tmp_path):
    more = ["--beta", 0, "--temperature", 2, "--steps", 2, "--lr", 1e-3, "--eval-data", folder / "pairs.jsonl"]
    run(*flags("gkd", tmp_path, *more))
    first, last = rows_of(tmp_path)
    assert first["loss"] == pytest.approx(forward_kl(chat_model_folder()), rel=1e-4)
    assert last["eval_loss"] == pytest.approx(forward_kl(chat_model_folder(), tmp_path), rel=1e-4)
    assert last["eval_loss"] < first["loss"] and "eval_perplexity" not in last


def test_grpo_raises_the_reward(flags, tmp_path):
    more = ["--steps", 8, "--lr", 1e-2, "--full", "--beta", 0.01, "--temperature", 0.7, "--hold-out", 2]
    run(*flags("grpo", tmp_path, *more, "--eval-every", 8, rewards=("letters", "One")))
    first, *_, last = rows = rows_of(tmp_path)
    assert last["reward"] > first["reward"] + 1 and last["eval_loss"] == -last["eval_reward"] < -first["reward"]
    assert first["reward"] == pytest.approx(first["rewards/letters"] + 1) and first["rewards/One"] == 1
    assert first["kl"] < 1e-8 < last["kl"] and max(row["logp_gap"] for row in rows) < 1e-3


@pytest.mark.parametrize(("task", "more"), [("dpo", ["--full"]), ("gkd", []), ("grpo", ["--lora-dropout", 0.1])])
def test_a_resumed_run_repeats_the_whole_one(flags, tmp_path, monkeypatch, task, more):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    more = [*more, "--steps", 3, "--batch-size", 2, "--lr", 1e-3, "--hold-out", 1, "--save-every", 1, "--keep", 3]
    run(*flags(task, whole, *more))
    monkeypatch.setattr(loop, "_TRIED_FIRST", ("cpu",))  # the memory trial of a GPU must change nothing either
    run(*flags(task, parts, *more, "--max-time", 0))
    assert logged(parts, "step") == [1]
    run("train", "--config", parts / "train_config.yaml", "--resume", "--max-time", "1h")
    for name in ("loss", "grad_norm", "reward", "eval_loss"):
        assert column(parts, name) == column(whole, name)
    torch.testing.assert_close(weights(parts), weights(whole), rtol=0, atol=0)


@pytest.mark.parametrize(("reward", "mesh"), [("only_first", []), ("first_rank_only", ["--tp", 2])])
def test_grpo_on_two_ranks_equals_one(flags, tmp_path, reward, mesh):
    """With `only_first`, one rank or both have no group to learn from. The last batch leaves a rank no prompt."""
    more = ["--batch-size", 2, "--lr", 1e-3, "--loss-type", "dr_grpo"]
    job = start(*flags("grpo", tmp_path / "two", *more, *mesh, rewards=[reward]), ranks=2)
    run(*flags("grpo", tmp_path / "one", *more, rewards=["letters" if mesh else reward]))
    succeed(job)
    for name in ("reward", "grad_norm", "skipped"):
        assert column(tmp_path / "two", name) == pytest.approx(column(tmp_path / "one", name), rel=1e-3)
    assert sum(logged(tmp_path / "two", "skipped")) == (0 if mesh else 2)


def test_what_cannot_work_is_refused_with_its_cause(flags, folder, tmp_path, capsys):
    output = tmp_path / "run"
    shutil.copy(folder / "rewards.py", tmp_path)
    (tmp_path / "bad.py").write_text("def (")
    grpo = train_flags(output, "--task", "grpo")
    cases = {
        "--beta does not apply to --task sft": train_flags(output, "--beta", 0),
        "--teacher does not apply to --task dpo, only to gkd": flags("dpo", output, "--teacher", "a/b"),
        "--num-generations does not apply": flags("gkd", output, "--num-generations", 2),
        "needs --teacher": train_flags(output, "--task", "gkd"),
        "needs --reward": grpo,
        "from 0 to 1": flags("gkd", output, "--beta", 2),
        "Choose one of 'sigmoid'": flags("dpo", output, "--loss-type", "bnpo"),
        "at least 2": flags("grpo", output, "--num-generations", 1),
        "--temperature must be": flags("grpo", output, "--temperature", 0),
        "--truncation right": flags("grpo", output, "--truncation", "right"),
        f"which {SAMPLE}, line 1 lacks": train_flags(output, "--task", "dpo"),
        "Choose one of 'GSM8KAccuracyReward'": [*grpo, "--reward", "accuracy"],
        "look like file.py:function": [*grpo, "--reward", "rewards.py"],
        "does not exist": [*grpo, "--reward", f"{tmp_path}/none.py:f"],
        "failed with SyntaxError": [*grpo, "--reward", f"{tmp_path}/bad.py:f"],
        "no function or Reward class named absent": flags("grpo", output, rewards=["absent"]),
        "the same one": flags("grpo", output, f"{tmp_path}/rewards.py:letters"),
    }
    for cause, arguments in cases.items():
        assert cause in refusal(capsys, *arguments)
    assert not output.exists()
    for reward, cause in {"broken": "ZeroDivisionError", "short": "each of its 40", "One": "different rewards"}.items():
        with pytest.raises(SystemExit):
            run(*flags("grpo", output, "--overwrite", rewards=[reward]))
        assert cause in capsys.readouterr().err.splitlines()[-1]
    resumed = flags("grpo", output, "--resume", "--temperature", 2, rewards=["One"])
    assert "has --temperature 1.0, so it cannot resume" in refusal(capsys, *resumed)


def test_the_examples_reward():
    (correct,) = load_rewards([(ROOT / "examples/sums.py", "correct")]).values()
    rows = [{"messages": [{"role": "assistant", "content": text}]} for text in ("3 + 4 = 7.", "7 or 17", "")]
    assert correct(rows, ["7"] * 3) == [1, 0, 0]
