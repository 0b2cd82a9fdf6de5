"""`save`, `load` and `resume_from_checkpoint` on one device."""

import contextlib
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

from tests.support.models import (
    CALLS,
    ROWS,
    adapter_folder,
    assert_same_tensors,
    build,
    chat_model_folder,
    model_folder,
    train,
)
from twinkle_mcore.verify import checks, compare, oracle


@pytest.fixture(params=["lora", "full"])
def subject(request):
    base = model_folder("qwen3")
    return checks.Subject(base, adapter_folder(base) if request.param == "lora" else None, CALLS)


@pytest.fixture
def trained(subject):
    model = subject.build()
    train(model, CALLS)
    return model


def test_names_intervals_and_what_peft_finds(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = build(chat_model_folder(), {"target_modules": "all-linear"})
    train(model, [ROWS] * 3)
    assert model.save(interval=2) is None and not os.listdir()
    assert model.save(interval=3) == "output/checkpoint-step-3"
    loaded = AutoPeftModelForCausalLM.from_pretrained("output/checkpoint-step-3")
    logps = [oracle.row_logps(loaded, row).detach() for row in ROWS]
    assert compare.logp_error(model.forward_only(inputs=ROWS)["logps"], logps) < compare.FP32_TOLERANCE
    assert "<end>" in AutoTokenizer.from_pretrained("output/checkpoint-step-3").chat_template
    fresh = build(chat_model_folder())
    fresh.load("checkpoint-step-3")
    assert_same_tensors(fresh.get_state_dict(), model.get_state_dict())


def test_a_default_name_is_not_taken_from_another_adapter(tmp_path):
    model = build(model_folder("qwen3"), {"r": 2})
    model.save(output_dir=tmp_path)
    model.save(output_dir=tmp_path)
    model.add_adapter_to_model("other", {"r": 3})
    for options in ({}, {"adapter_name": "default", "merge_lora": True}):
        with pytest.raises(FileExistsError, match="already holds the adapter 'default'"):
            model.save(output_dir=tmp_path, **options)


def test_gradients_that_a_step_has_used_are_not_resumed(subject, trained, tmp_path):
    trained.forward_backward(inputs=ROWS)
    trained.step()
    resumed = subject.build()
    resumed.resume_from_checkpoint(trained.save("saved", tmp_path, save_optimizer=True))
    trained.zero_grad()
    assert train(resumed, CALLS) == train(trained, CALLS)


def test_after_a_load_a_zero_rate_step_changes_nothing(subject, tmp_path):
    first, second = subject.build("bf16"), subject.build("bf16")
    train(first, CALLS)
    train(second, [ROWS])
    first.save("saved", tmp_path)
    second.load("saved", tmp_path)
    second.forward_backward(inputs=ROWS)
    second.step({"lr": 0.0})
    assert second.forward_only(inputs=ROWS)["loss"] == first.forward_only(inputs=ROWS)["loss"]


def test_merging_leaves_the_model_as_it_was(subject, tmp_path):
    model = subject.build("bf16")
    base, loss = model.get_state_dict(adapter_name=""), model.forward_only(inputs=ROWS)["loss"]
    model.save("merged", tmp_path, merge_lora=True)
    assert_same_tensors(model.get_state_dict(adapter_name=""), base)
    assert model.forward_only(inputs=ROWS)["loss"] == loss


def test_trainer_state_and_the_step_count(subject, trained, tmp_path):
    folder = Path(trained.save("saved", tmp_path, save_optimizer=True, consumed_train_samples=9))
    progress = {"cur_step": 2, "consumed_train_samples": 9, "gradient_accumulation_steps": 1}
    assert json.loads((folder / "trainer_state.json").read_text()) == {"checkpoint_version": 1, **progress}
    resumed = subject.build()
    assert resumed.resume_from_checkpoint(folder) == progress
    train(resumed, [ROWS])
    assert {int(state["step"]) for state in resumed._slots.get(None).state.optimizer.state.values()} == {3}


def test_saving_and_resuming_before_the_first_step(subject, trained, tmp_path):
    fresh = subject.build()
    trained.resume_from_checkpoint(fresh.save("saved", tmp_path, save_optimizer=True))
    assert train(trained, CALLS) == train(fresh, CALLS)


def test_saving_again_replaces_our_files_and_keeps_the_users(trained, tmp_path):
    folder = Path(trained.save("saved", tmp_path, save_optimizer=True))
    (folder / "notes.txt").write_text("mine")
    trained.save("saved", tmp_path)
    assert (folder / "notes.txt").read_text() == "mine"
    assert not (folder / "trainer_state.json").exists() and not list(folder.rglob("rank-*"))
    with pytest.raises(FileNotFoundError, match="save_optimizer=True"):
        trained.resume_from_checkpoint(folder)


def test_other_models_are_never_overwritten(subject, trained, tmp_path):
    foreign = shutil.copytree(subject.base, tmp_path / "foreign")
    with pytest.raises(FileExistsError, match="did not save"):
        trained.save(str(foreign))
    ours = build(subject.base).save("ours", tmp_path)
    with pytest.raises(FileExistsError, match="base model"):
        build(ours, {"r": 2}).save("ours", tmp_path)


class Killed(BaseException):
    pass


def test_a_save_cut_off_at_any_file_operation_leaves_the_old_or_the_new(subject, trained, tmp_path, monkeypatch):
    trained.save("original", tmp_path, save_optimizer=True)
    weights = {2: trained.get_state_dict()}
    train(trained, [ROWS])
    weights[3], reader, found = trained.get_state_dict(), subject.build(), []
    for survives in range(12):
        folder, left = shutil.copytree(tmp_path / "original", tmp_path / str(survives)), iter(range(survives))

        def until_killed(operation, left=left):
            def run(*args, **kwargs):
                if next(left, None) is None:
                    raise Killed
                return operation(*args, **kwargs)

            return run

        with monkeypatch.context() as patch, contextlib.suppress(Killed):
            for name in ("rename", "replace", "unlink", "rmdir"):
                patch.setattr(os, name, until_killed(getattr(os, name)))
            trained.save(str(folder), save_optimizer=True)
        found.append(reader.resume_from_checkpoint(folder)["cur_step"])
        assert_same_tensors(reader.get_state_dict(), weights[found[-1]])
    assert found == sorted(found) and set(found) == {2, 3}


@pytest.mark.parametrize("damage", ["missing", "cut", "flipped"])
@pytest.mark.parametrize(
    "pattern", ["*.safetensors", "trainer_state.json", "training_state/rank-*", "training_state/*.pt"]
)
def test_damage_is_refused_by_name_and_changes_nothing(subject, trained, pattern, damage, tmp_path):
    (path,) = Path(trained.save("saved", tmp_path, save_optimizer=True)).glob(pattern)
    data = path.read_bytes()
    path.unlink()
    if damage != "missing":
        path.write_bytes(data[:-3] if damage == "cut" else data[:-3] + bytes([data[-3] ^ 1]) + data[-2:])
    model = subject.build()
    before = model.get_state_dict()
    with pytest.raises((ValueError, FileNotFoundError), match=f"damaged: .*{path.name}"):
        model.resume_from_checkpoint(tmp_path / "saved")
    assert_same_tensors(model.get_state_dict(), before)


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_no_pickled_object_is_run(trained, tmp_path):
    folder = Path(trained.save("saved", tmp_path, save_optimizer=True))
    (folder / "twinkle_mcore.json").unlink()
    torch.save({"optimizer": MakesAFolder(tmp_path / "made")}, folder / "training_state/settings.pt")
    with pytest.raises(ValueError, match=r"settings\.pt"):
        trained.resume_from_checkpoint(folder)
    assert not (tmp_path / "made").exists()


def test_a_newer_format_is_refused(trained, tmp_path):
    manifest = Path(trained.save("saved", tmp_path), "twinkle_mcore.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 2}))
    with pytest.raises(ValueError, match="format version 2"):
        trained.load(manifest.parent)


def test_another_optimizer_or_scheduler_is_refused(subject, trained, tmp_path):
    trained.set_lr_scheduler("StepLR", step_size=2)
    folder, model = trained.save("saved", tmp_path, save_optimizer=True), subject.build()
    with pytest.raises(ValueError, match=r"StepLR.*set_lr_scheduler"):
        model.resume_from_checkpoint(folder)
    model.set_optimizer("SGD")
    with pytest.raises(ValueError, match=r"AdamW.*SGD"):
        model.resume_from_checkpoint(folder)
    model.resume_from_checkpoint(folder, resume_only_model=True)
    assert_same_tensors(model.get_state_dict(), trained.get_state_dict())


@pytest.mark.parametrize(("settings", "message"), [({"r": 4}, "shape"), ({"lora_alpha": 9}, "lora_alpha")])
def test_an_adapter_of_another_shape_or_scale_is_refused(settings, message):
    base = model_folder("qwen3")
    with pytest.raises(ValueError, match=message):
        build(base, adapter_folder(base)).load(adapter_folder(base, **settings))
