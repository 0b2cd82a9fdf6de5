"""`twinkle-mcore train`."""

import json
import os
import random
import signal
import time

import pytest
import torch
from safetensors.torch import load_file

from tests.cli.helpers import refusal, rows_of, run
from tests.support.commands import SAMPLE, logged, start, succeed, train_flags
from tests.support.models import REAL_MODEL, assert_same_tensors, chat_model_folder
from twinkle_mcore.template import Template
from twinkle_mcore.trainer.hardware import published_flops
from twinkle_mcore.verify import oracle


def held_out_loss(rows, *model):
    reference = oracle.load_reference(*model)
    with torch.no_grad():
        return -sum(oracle.row_logps(reference, row).sum().item() for row in rows)


def test_a_real_model_learns_what_transformers_and_peft_then_measure(tmp_path):
    lines = SAMPLE.read_text().splitlines()
    (tmp_path / "train.jsonl").write_text("\n".join(lines[number] for number in range(len(lines)) if number % 8))
    run("train", "--model", REAL_MODEL, "--data", tmp_path / "train.jsonl", "--output", tmp_path / "run", "--lr", 1e-3)
    rows = Template(REAL_MODEL).batch_encode(map(json.loads, lines[::8]))
    assert held_out_loss(rows, REAL_MODEL, tmp_path / "run") < 0.9 * held_out_loss(rows, REAL_MODEL)
    assert json.loads((tmp_path / "run/adapter_config.json").read_text())["base_model_name_or_path"] == REAL_MODEL


def test_full_fine_tuning_on_questions_and_answers(tmp_path):
    data = tmp_path / "sums.jsonl"
    data.write_text("\n".join(json.dumps({"question": f"{n}+1?", "answer": f"It is {n + 1}."}) for n in range(10)))
    output = succeed(
        start(*train_flags(tmp_path / "run", "--full", "--epochs", 3, "--batch-size", 4, "--lr", 1e-2, data=data))
    )
    assert "step 9/9  loss" in output and "tokens/s" in output and "left" in output
    assert logged(tmp_path / "run", "epoch") == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    rows = [
        Template(chat_model_folder()).encode(
            {"messages": [{"role": "user", "content": "11+1?"}, {"role": "assistant", "content": "It is 12."}]}
        )
    ]
    assert held_out_loss(rows, tmp_path / "run") < 0.7 * held_out_loss(rows, chat_model_folder())


def test_the_adapter_the_schedule_and_the_mix_follow_their_flags(tmp_path):
    extra, output = tmp_path / "extra.jsonl", tmp_path / "run"
    extra.write_text("\n".join(json.dumps({"problem": f"{n}?", "answer": "Yes."}) for n in range(4)))
    data = ["--data", f"{extra}:4", "--columns", "problem=question"]  # with a quarter of the 64 samples, 32 rows
    lora = ["--lora-rank", 2, "--lora-alpha", 3, "--lora-targets", "q_proj,v_proj", "up_proj"]
    schedule = ["--schedule", "linear", "--warmup", 2, "--lr", 0.01, "--min-lr", 0.002]
    run(*train_flags(output, *data, *lora, *schedule, data=f"{SAMPLE}:0.25"))
    assert logged(output, "learning_rate") == pytest.approx([0, 0.005, 0.01, 0.006])
    adapter = json.loads((output / "adapter_config.json").read_text())
    assert (adapter["r"], adapter["lora_alpha"]) == (2, 3)
    trained = {name.split(".")[-3] for name in load_file(output / "adapter_model.safetensors")}
    assert trained == {"q_proj", "v_proj", "up_proj"}


def test_experts_on_a_mesh_with_their_loss_their_load_and_lora(tmp_path):
    model = chat_model_folder("granitemoe")
    flags = ["train", "--model", model, "--data", SAMPLE, "--steps", 2, "--batch-size", 4, "--precision", "no"]
    flags += ["--lora-target-parameters", "experts.gate_up_proj,experts.down_proj", "--router-aux-loss-coef", 0.1]
    run(*flags, "--output", tmp_path / "alone")
    succeed(start(*flags, "--output", tmp_path / "mesh", "--ep", 2, "--etp", 2, ranks=4))
    for name in ("loss", "grad_norm", "aux_loss", "expert_load_max", "expert_load_min"):
        assert logged(tmp_path / "mesh", name) == pytest.approx(logged(tmp_path / "alone", name), rel=1e-4)
    trained = oracle.trained_tensors(oracle.load_reference(model, tmp_path / "mesh"))
    assert sum(bool(tensor.any()) for name, tensor in trained.items() if ".experts." in name) == 8


def test_the_worst_case_is_tried_first_and_the_hardware_is_logged(tmp_path, monkeypatch):
    tried = []
    monkeypatch.setattr("twinkle_mcore.trainer.loop._TRIED_FIRST", ("cpu",))
    monkeypatch.setattr("twinkle_mcore.model.megatron.rehearse", lambda worst, *_: tried.append(worst.tokens))
    monkeypatch.setattr("twinkle_mcore.trainer.hardware.peak_flops", lambda *_: 1e9)
    run(*train_flags(tmp_path, "--steps", 1, "--batch-size", 2, "--full"))
    rows = Template(chat_model_folder()).batch_encode(map(json.loads, SAMPLE.read_text().splitlines()))
    assert tried == [sum(sorted(row["length"] for row in rows)[-2:])]
    (row,), weights = rows_of(tmp_path), oracle.load_reference(chat_model_folder()).num_parameters()
    assert 4 * weights < row["mfu"] * 1e9 / row["tokens_per_second"] < 12 * weights
    assert 0.1 < row["peak_memory_gib"] < 16
    names = ("NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "NVIDIA A100-SXM4-80GB", "NVIDIA A10G", "NVIDIA A100 MIG 1g")
    assert list(map(published_flops, names)) == [989e12, 756e12, 312e12, None, None]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--steps", 1, "--epochs", 1], "--steps or --epochs"),
        (["--full", "--lora-rank", 4], "--lora-rank or --full"),
        (["--full", "--lora-targets", "q_proj"], "--lora-targets or --full"),
        (["--steps", 0], "--steps"),
        (["--epochs", 0], "--epochs"),
        (["--lora-rank", 0], "--lora-rank"),
        (["--lora-alpha", 0], "--lora-alpha"),
        (["--lora-targets", "nothing"], "nothing"),
        (["--lora-target-parameters", "experts.down_proj"], "experts.down_proj"),
        (["--router-aux-loss-coef", 0.1], "no experts"),
        (["--warmup", 2.5], "--warmup"),
        (["--min-lr", 1], "--min-lr"),
        (["--report-to", "mlflow"], "mlflow"),
        (["--eval-every", 2], "--hold-out"),
        (["--eval-split", "test"], "a file has no splits"),
        (["--hold-out", 0], "--hold-out"),
        (["--eval-data", "./absent.jsonl"], "absent.jsonl"),
        (["--lr", "nan"], "--lr"),
        (["--max-time", "soon"], "--max-time"),
        (["--stpes", 3], "--stpes"),
        (["--tp", 2], "torchrun"),
        (["--max-length", 5], "line 1"),
    ],
)
def test_bad_flags(flags, message, tmp_path, capsys):
    assert message in refusal(capsys, *train_flags(tmp_path / "run", *flags))
    assert not (tmp_path / "run").exists()


def test_bad_models_and_data(tmp_path, capsys):
    output, unanswered = tmp_path / "run", tmp_path / "unanswered.jsonl"
    unanswered.write_text(json.dumps({"messages": [{"role": "user", "content": "Anyone?"}]}))
    assert "absent.jsonl" in refusal(capsys, *train_flags(output, data=tmp_path / "absent.jsonl"))
    assert "absent.jsonl" in refusal(capsys, *train_flags(output, data="absent.jsonl"))
    assert "no labelled token" in refusal(capsys, *train_flags(output, data=unanswered))
    assert "nowhere" in refusal(capsys, "train", "--model", tmp_path / "nowhere", "--data", SAMPLE, "--output", output)
    assert not output.exists()


def test_an_earlier_run_is_never_overwritten_unasked(tmp_path, capsys):
    (tmp_path / "job.log").write_text("mine")
    run(*train_flags(tmp_path, "--steps", 2, "--save-every", 1))
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    assert "earlier run" in refusal(capsys, *train_flags(tmp_path))
    assert "--lr" in refusal(capsys, *train_flags(tmp_path, "--resume", "--lr", 0.5))
    assert "absent" in refusal(capsys, *train_flags(tmp_path, "--overwrite", data=tmp_path / "absent"))
    assert "did not save" in refusal(capsys, *train_flags(chat_model_folder(), "--overwrite"))
    run(*train_flags(tmp_path, "--steps", 2, "--resume"))
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before
    run(*train_flags(tmp_path, "--steps", 3, "--resume"))
    assert logged(tmp_path, "step") == [1, 2, 3]
    run(*train_flags(tmp_path, "--steps", 1, "--overwrite", "--full"))
    assert logged(tmp_path, "step") == [1] and (tmp_path / "job.log").read_text() == "mine"
    assert not list(tmp_path.rglob("adapter*")) and (tmp_path / "model.safetensors").exists()
    assert "kept no checkpoint" in refusal(capsys, *train_flags(tmp_path, "--steps", 2, "--resume", "--full"))


def steps_done(output):
    path = output / "metrics.jsonl"
    return path.read_text().count("\n") if path.exists() else 0


def assert_same_run(output, unbroken):
    assert logged(output) == logged(unbroken)
    assert_same_tensors(*(load_file(folder / "adapter_model.safetensors") for folder in (output, unbroken)))


def test_kill_9_at_any_moment_leaves_a_run_that_resumes(tmp_path):
    flags = ["--steps", 90, "--batch-size", 2, "--lora-dropout", 0.1, "--precision", "bf16", "--resume"]
    succeed(start(*train_flags(tmp_path / "unbroken", *flags)))
    output, moments, resumes = tmp_path / "killed", random.Random(0), 0
    flags += ["--save-every", 1, "--keep", 1]
    for _ in range(20):
        reached, job = steps_done(output), start(*train_flags(output, *flags))
        job.wait_until(lambda reached=reached: steps_done(output) > max(reached, 1))
        time.sleep(moments.uniform(0, 0.04))
        (ended,) = job.kill()
        assert ended.status == -signal.SIGKILL
        resumes += "Resumed from" in ended.output
    succeed(start(*train_flags(output, *flags)))
    assert resumes >= 18
    assert_same_run(output, tmp_path / "unbroken")
    assert [path.name for path in (output / "checkpoints").iterdir()] == ["step-90"]


def test_signals_and_time_limits_save_and_stop_under_srun(tmp_path):
    def job(output, *more):
        return start(*train_flags(output, "--steps", 30, "--pp", 2, "--resume", *more), ranks=2, slurm=True)

    succeed(job(tmp_path / "unbroken"))
    output = tmp_path / "stopped"
    for number in (signal.SIGTERM, signal.SIGUSR1):
        reached, running = steps_done(output), job(output)
        running.wait_until(lambda reached=reached: steps_done(output) > reached)
        os.kill(running.processes[1].pid, number)
        assert f"Stopped by {number.name}" in succeed(running)
        assert (output / f"checkpoints/step-{steps_done(output)}").is_dir()
    assert "Stopped by --max-time" in succeed(job(output, "--max-time", "0.1s"))
    succeed(job(output))
    assert_same_run(output, tmp_path / "unbroken")
    assert len(list((output / "checkpoints").iterdir())) == 2


def test_mesh_flags_train_the_same_model(tmp_path):
    flags = ["--steps", 3, "--precision", "no"]
    succeed(start(*train_flags(tmp_path / "alone", *flags)))
    mesh = ["--tp", 2, "--sp", "--cp", 2, "--fsdp", 2, "--recompute", "full", "--offload-optimizer"]
    assert "fsdp2 x cp2 x tp2+sp" in succeed(start(*train_flags(tmp_path / "mesh", *flags, *mesh), ranks=8))
    for name in ("loss", "grad_norm"):
        assert logged(tmp_path / "mesh", name) == pytest.approx(logged(tmp_path / "alone", name), rel=1e-4)


def test_an_impossible_mesh_is_one_line_on_every_rank(tmp_path):
    for ended in start(*train_flags(tmp_path / "run", "--tp", 3), ranks=3).wait():
        (line,) = ended.output.splitlines()
        assert ended.status == 1 and "Sizes that work: 1, 2, 4, 8" in line


def test_a_fraction_of_an_epoch_is_not_rounded_to_a_whole_one(tmp_path):
    run(*train_flags(tmp_path, "--epochs", 1.5, "--batch-size", 1, data=f"{SAMPLE}:0.03"))
    assert logged(tmp_path, "epoch") == [0, 0, 1]


def test_a_run_resumes_on_a_moved_folder_of_data_but_not_on_a_changed_one(tmp_path, capsys):
    (data := tmp_path / "data").mkdir()
    (data / "a.csv").write_text("question,answer\n1+1?,2\n")
    assert "own files" in refusal(capsys, *train_flags(data / "run", data=data))
    run(*train_flags(tmp_path / "run", data=data))
    data = data.rename(tmp_path / "moved")
    run(*train_flags(tmp_path / "run", "--resume", data=data))
    (data / "a.csv").write_text("question,answer\n1+1?,3\n")
    assert "--data" in refusal(capsys, *train_flags(tmp_path / "run", "--resume", data=data))


def test_a_run_that_started_while_this_one_loaded_is_left_alone(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("twinkle_mcore.cli.train_loop.Trainer", lambda *_: (tmp_path / "run.json").write_text("other"))
    assert "Another run" in refusal(capsys, *train_flags(tmp_path))
    assert (tmp_path / "run.json").read_text() == "other"
