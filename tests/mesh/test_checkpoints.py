"""Saving from one mesh and resuming on another."""

import errno
import json
import os
import random
import time
from pathlib import Path

import pytest
import torch

from tests.support.layouts import mesh_of
from tests.support.models import (
    CALLS,
    ROWS,
    VOCAB,
    adapter_folder,
    assert_same_tensors,
    assert_within,
    build,
    model_folder,
    train,
)
from tests.support.ranks import run_ranks
from twinkle_mcore import initialize, is_master
from twinkle_mcore.checkpoint import export, state, writer
from twinkle_mcore.dataloader import DataLoader
from twinkle_mcore.verify import checks, compare, fixtures, oracle

DATA = fixtures.random_rows([5, 1, 20, 9, 0, 14, 3, 30, 2, 8, 11, 6, 4, 17], VOCAB)  # 4 batches: step 5 begins an epoch
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def subject_of(kind, family="qwen3", **lora):
    base = model_folder(family, num_hidden_layers=5)
    return checks.Subject(base, None if kind == "full" else adapter_folder(base, **lora), CALLS)


def _run(layout, subject, precision, last_call, resume_from=None, save_to=None, accumulation=1):
    initialize(global_device_mesh=mesh_of(layout))
    model = subject.build(precision)
    model.set_lr_scheduler("CosineWarmupScheduler", num_warmup_steps=1, num_training_steps=8)
    loader, call = DataLoader(DATA, batch_size=4, min_batch_size=1, shuffle=True), 0
    if resume_from:
        progress = model.resume_from_checkpoint(resume_from)
        loader.resume_from_checkpoint(progress["consumed_train_samples"])
        call = progress["cur_step"]
    trace = []
    while call < last_call:
        for batch in loader:
            trace.append(
                (
                    *train(model, [batch], gradient_accumulation_steps=accumulation),
                    random.random(),
                    torch.rand(()).item(),
                )
            )
            call += 1
            if call == last_call:
                break
    if save_to:
        model.save(str(save_to), save_optimizer=True, background=True, **loader.get_state())
        train(model, [ROWS, ROWS])  # must not reach the checkpoint
        model.wait_for_save()
    return trace, model.get_state_dict()


def run(layout, *arguments):
    return run_ranks(mesh_of(layout).world_size, _run, layout, *arguments)[-1]


@pytest.mark.parametrize(
    ("layout", "kind", "precision", "pause", "accumulation"),
    [
        ("", "lora", "bf16", 3, 1),
        ("", "full", "fp16", 4, 1),
        ("dp2", "lora", "bf16", 3, 1),
        ("dp2", "full", "bf16", 3, 1),
        ("dp2", "lora", "bf16", 5, 1),
        ("tp2+sp x pp2", "lora", "bf16", 3, 1),
        ("fsdp2", "full", "bf16", 3, 1),
        ("", "lora", "bf16", 3, 2),
    ],
)
def test_a_resumed_run_is_the_unbroken_one_bit_for_bit(layout, kind, precision, pause, accumulation, tmp_path):
    subject = subject_of(kind, lora_dropout=0.1)
    trace, weights = run(layout, subject, precision, 6, None, None, accumulation)
    before, _ = run(layout, subject, precision, pause, None, tmp_path / "saved", accumulation)
    after, resumed = run(layout, subject, precision, 6, tmp_path / "saved", None, accumulation)
    assert before + after == trace
    assert_same_tensors(resumed, weights)


@pytest.mark.parametrize("kind", ["lora", "full"])
@pytest.mark.parametrize(
    ("layouts", "accumulation"),
    [(("tp2", "pp2", ""), 1), (("dp2 x tp4+sp", "fsdp2 x dp2 x pp2", "dp2 x pp2 x vpp2 x tp2+sp"), 3)],
    ids=str,
)
def test_resuming_on_other_meshes(layouts, accumulation, kind, tmp_path):
    """With accumulation, both saves fall inside a window."""
    subject = subject_of(kind)
    _, weights = run("", subject, "no", 6, None, None, accumulation)
    run(layouts[0], subject, "no", 2, None, tmp_path / "a", accumulation)
    run(layouts[1], subject, "no", 4, tmp_path / "a", tmp_path / "b", accumulation)
    _, resumed = run(layouts[2], subject, "no", 6, tmp_path / "b", None, accumulation)
    assert_within(compare.tensor_errors(resumed, weights), checks.RESUME_TOLERANCE)


def _export(layout, subject, folder):
    writer.MAX_FILE_BYTES = 100_000
    model = subject.build(device_mesh=mesh_of(layout))
    train(model, CALLS)
    return checks.check_export(subject, model, folder)


@pytest.mark.parametrize("kind", ["lora", "full"])
@pytest.mark.parametrize(
    ("layout", "family"), [("tp4", "llama"), ("tp2 x pp2 x vpp2", "qwen3"), ("fsdp3 x pp2", "qwen2")]
)
def test_exports_load_in_transformers_and_peft(layout, family, kind, tmp_path):
    subject = subject_of(kind, family, target_modules=r".*(proj|lm_head)")
    assert run_ranks(mesh_of(layout).world_size, _export, layout, subject, tmp_path)[0].passed
    index = json.loads((tmp_path / "model/model.safetensors.index.json").read_text())["weight_map"]
    assert {path.name for path in (tmp_path / "model").glob("*.safetensors")} == set(index.values())
    assert len(set(index.values())) > 2


def _fill_disk_after(limit):
    """Files stop growing with ENOSPC once `limit` bytes have been written."""
    real_open, written = Path.open, [0]

    def limited_open(path, mode="r", *args, **kwargs):
        file = real_open(path, mode, *args, **kwargs)
        if mode != "wb":
            return file

        class Full:
            __enter__, __exit__ = (lambda self: self), (lambda self, *_: file.close())

            def write(self, data):
                written[0] += file.write(data)
                if written[0] > limit:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))

        return Full()

    Path.open = limited_open
    return lambda: setattr(Path, "open", real_open)


def _save_on_a_full_disk(subject, folder, failing_rank, background):
    model = subject.build(device_mesh=mesh_of("tp2"))
    train(model, CALLS)
    model.save("last", folder, save_optimizer=True)
    saved = model.get_state_dict()
    train(model, CALLS)
    free_space = _fill_disk_after(60_000) if model.device_mesh.tp_rank == failing_rank else lambda: None
    for name in ("last", "new"):
        with pytest.raises(OSError, match="No space left"):
            model.save(name, folder, save_optimizer=True, background=background)
            model.wait_for_save()
    free_space()
    assert model.resume_from_checkpoint(folder / "last")["cur_step"] == 2
    assert_same_tensors(model.get_state_dict(), saved)


@pytest.mark.parametrize(("failing_rank", "background"), [(0, False), (1, False), (0, True)])
def test_a_full_disk_fails_on_every_rank_and_keeps_the_last_checkpoint(failing_rank, background, tmp_path):
    run_ranks(2, _save_on_a_full_disk, subject_of("full"), tmp_path, failing_rank, background)
    assert [path.name for path in tmp_path.iterdir()] == ["last"]
    assert not list(tmp_path.rglob(".*"))


def _save_slowly(subject, folder, background):
    if is_master():
        write = export.write_tensors
        export.write_tensors = state.write_tensors = lambda *arguments: (time.sleep(0.5), write(*arguments))[1]
    model = subject.build(device_mesh=mesh_of("pp2"))
    weights = model.get_state_dict()
    model.save("slow", folder, save_optimizer=True, background=background)
    assert (folder / "slow").exists() != background
    train(model, CALLS)
    model.wait_for_save()
    return weights


@pytest.mark.parametrize(("background", "kind"), [(False, "lora"), (True, "lora"), (True, "full")])
def test_a_slow_save_holds_the_weights_from_when_it_began(background, kind, tmp_path):
    subject = subject_of(kind)
    weights = run_ranks(2, _save_slowly, subject, tmp_path, background)[1]
    saved = oracle.trained_tensors(oracle.load_reference(*[subject.base] * (kind == "lora"), tmp_path / "slow"))
    assert_same_tensors(saved, weights)


def _resume_in_fp32(subject, folder):
    coarse, fine = (subject.build(precision, device_mesh=mesh_of("dp2")) for precision in ("bf16", "no"))
    train(coarse, CALLS)
    fine.resume_from_checkpoint(coarse.save("saved", folder, save_optimizer=True))
    return [piece.values for piece in fine._backbone.pieces()]


def test_replicas_agree_after_resuming_in_a_finer_precision(tmp_path):
    first, second = run_ranks(2, _resume_in_fp32, subject_of("full"), tmp_path)
    assert all(map(torch.equal, first, second))


def _resume_damaged(subject, folder):
    model = subject.build(device_mesh=mesh_of("dp2"))
    with pytest.raises(ValueError, match=r"damaged: training_state/rank-00000\.safetensors"):
        model.resume_from_checkpoint(folder)


def test_damage_is_refused_on_every_rank(tmp_path):
    subject = subject_of("lora")
    model = build(subject.base, subject.adapter)
    train(model, CALLS)
    path = Path(model.save("saved", tmp_path, save_optimizer=True), "training_state/rank-00000.safetensors")
    path.write_bytes(path.read_bytes()[:-4] + b"oops")
    run_ranks(2, _resume_damaged, subject, tmp_path / "saved")


def test_ranks_that_own_no_optimizer_state(tmp_path):
    subject = subject_of("lora", r=1, target_modules=["k_proj"], layers_to_transform=[0])
    _, weights = run("dp4", subject, "no", 4)
    run("dp4", subject, "no", 2, None, tmp_path / "saved")
    assert min(path.stat().st_size for path in tmp_path.glob("saved/training_state/rank-*")) < 100
    assert_same_tensors(run("dp4", subject, "no", 4, tmp_path / "saved")[1], weights)
