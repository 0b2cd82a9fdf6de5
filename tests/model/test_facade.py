"""The facade's methods on one device."""

import math

import pytest
import torch
from peft import LoraConfig
from transformers import get_cosine_schedule_with_warmup, get_linear_schedule_with_warmup

from tests.support.models import (
    CALLS,
    ROWS,
    VOCAB,
    adapter_folder,
    assert_same_tensors,
    assert_within,
    build,
    chat_model_folder,
    expected,
    model_folder,
    reference_weights,
    train,
)
from twinkle_mcore.loss import CrossEntropyLoss
from twinkle_mcore.model import MegatronModel, TransformersModel
from twinkle_mcore.template import Template
from twinkle_mcore.verify import checks, compare, fixtures, oracle

CHAT = {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello."}]}


@pytest.fixture(scope="module")
def subject():
    base = model_folder("llama")
    return checks.Subject(base, adapter_folder(base), CALLS)


@pytest.fixture
def model(subject):
    return subject.build()


@pytest.mark.parametrize("lora", [True, False], ids=["lora", "full"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", checks.ADAM),
        ("default", {"lr": 1e-2, "adam_eps": 1e-3}),
        ("Adam", {"lr": 1e-2, "adam_eps": 1e-3}),
        (torch.optim.AdamW([torch.zeros(1)], **checks.ADAM), {}),
    ],
    ids=["AdamW", "default", "Adam", "instance"],
)
def test_training_equals_torch_on_the_oracle(subject, lora, name, options):
    adapter = subject.adapter if lora else None
    model = build(subject.base, adapter)
    model.set_optimizer(name, **options)
    train(model, [*CALLS, ROWS])
    weights, _ = reference_weights(subject.base, adapter, [*CALLS, ROWS])
    assert_within(compare.tensor_errors(model.get_state_dict(), weights))


@pytest.mark.parametrize("name", ["SGD", "RMSprop", "NAdam", "Adagrad", "Adafactor", "Muon"])
def test_other_optimizers_train_and_resume(subject, name, tmp_path):
    first, second = build(subject.base, subject.adapter), build(subject.base, subject.adapter)
    for model in (first, second):
        model.set_optimizer(name, lr=3e-3, **({"momentum": 0.5} if name == "SGD" else {}))
        model.set_lr_scheduler("MultiStepLR", milestones=[3])
    losses = train(first, [ROWS] * 2)
    second.resume_from_checkpoint(first.save("saved", tmp_path, save_optimizer=True))
    assert train(first, CALLS) == train(second, CALLS)
    assert_same_tensors(first.get_state_dict(), second.get_state_dict())
    assert losses[1] < losses[0]


def rates(model, steps):
    seen = []
    for _ in range(steps):
        train(model, CALLS[1:])
        seen.append(model.calculate_metric(True)["learning rate"])
    return seen


def rates_of(make_scheduler, steps):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1e-2)
    scheduler, seen = make_scheduler(optimizer), []
    for _ in range(steps):
        seen.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return seen


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("CosineWarmupScheduler", get_cosine_schedule_with_warmup),
        ("LinearWarmupScheduler", get_linear_schedule_with_warmup),
    ],
)
def test_warmup_schedules(model, name, reference):
    model.set_lr_scheduler("StepLR", step_size=1)
    model.set_lr_scheduler(name, num_warmup_steps=2, num_training_steps=6)
    assert rates(model, 8) == pytest.approx(rates_of(lambda optimizer: reference(optimizer, 2, 6), 8))


@pytest.mark.parametrize("style", ["cosine", "linear", "constant", "inverse-square-root"])
def test_the_default_schedule_is_megatrons(model, style):
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

    model.set_lr_scheduler("default", lr_decay_steps=6, max_lr=0.5, min_lr=0.1, lr_warmup_steps=2, lr_decay_style=style)
    optimizer = torch.optim.SGD([torch.zeros(1)])
    megatron, wanted = OptimizerParamScheduler(optimizer, 0.0, 0.5, 0.1, 2, 6, style, 0.0, 0.0, 6, "constant"), []
    for _ in range(9):
        wanted.append(optimizer.param_groups[0]["lr"])
        megatron.step(1)
    assert rates(model, 9) == pytest.approx(wanted)


def test_a_scheduler_instance_and_overrides(model):
    model.set_lr_scheduler(torch.optim.lr_scheduler.ExponentialLR(torch.optim.SGD([torch.zeros(1)], lr=0.4), 0.5))
    assert rates(model, 3) == pytest.approx([0.4, 0.2, 0.1])
    before = model.get_state_dict()
    model.forward_backward(inputs=ROWS)
    model.step({"lr": 0.0})
    assert_same_tensors(model.get_state_dict(), before)


def test_accumulation_steps_after_exactly_g_calls(subject, model):
    windowed = build(subject.base)
    windowed.add_adapter_to_model("default", subject.adapter, gradient_accumulation_steps=2)
    windowed.set_optimizer("AdamW", **checks.ADAM)
    train(windowed, CALLS[:1])
    assert_same_tensors(windowed.get_state_dict(), model.get_state_dict())
    train(windowed, CALLS[1:])
    train(model, [ROWS])
    assert_within(compare.tensor_errors(windowed.get_state_dict(), model.get_state_dict()), 1e-6)


@pytest.mark.parametrize("norm_type", [1, 2, math.inf])
def test_clipping(subject, model, norm_type):
    gradients, before = expected(subject.base, subject.adapter).gradients, model.get_state_dict()
    norm = torch.cat([gradient.flatten() for gradient in gradients.values()]).norm(norm_type).item()
    model.set_optimizer("SGD", lr=1.0, weight_decay=0.0)
    model.forward_backward(inputs=ROWS)
    assert model.clip_grad_norm(norm / 4, norm_type) == pytest.approx(norm, rel=1e-5)
    model.step()
    moved = {name: 4 * (before[name] - values) for name, values in model.get_state_dict().items()}
    assert_within(compare.tensor_errors(moved, gradients))


def test_metrics_cover_the_calls_since_they_were_last_read(subject, model):
    exact = expected(subject.base, subject.adapter)
    loss = -torch.cat(exact.logps).sum().item() / 116
    for rows in CALLS:
        model.forward_only(inputs=rows)
        model.forward_backward(inputs=rows)
    model.clip_grad_and_step()
    assert model.calculate_metric(False) == {"loss": pytest.approx(loss)}
    metrics = model.calculate_metric(True)
    assert (metrics["loss"], metrics["grad_norm"]) == pytest.approx((loss, exact.gradient_norm), rel=1e-5)
    assert (metrics["iters"], metrics["tokens"]) == (1, sum(len(row["input_ids"]) for row in ROWS))
    assert model.calculate_metric(True) == model.calculate_metric(False) == {}


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_dft_under_either_reduction(subject, model, reduction):
    reference = oracle.load_reference(subject.base, subject.adapter)
    logps = torch.cat([oracle.row_logps(reference, row) for row in ROWS])
    (-(logps * logps.detach().exp()).sum() / 116).backward()
    model.set_loss("CrossEntropyLoss", reduction=reduction, dft=True)
    gradients = compare.model_outcome(model, CALLS, micro_batch_size=2).gradients
    assert_within(compare.tensor_errors(gradients, {n: t.grad for n, t in oracle.trained_tensors(reference).items()}))


def test_adapters_keep_apart(subject):
    folders = {
        "a": subject.adapter,
        "b": adapter_folder(subject.base, seed=1, r=2, target_modules=["v_proj", "lm_head"]),
    }
    shared = build(subject.base, recompute_granularity="full")
    base_weights = shared.get_state_dict()
    for name, folder in folders.items():
        shared.add_adapter_to_model(name, folder)
    for _ in range(2):
        for name, rows in zip(folders, CALLS, strict=True):
            shared.forward_backward(inputs=rows, adapter_name=name)
        for name in folders:
            shared.clip_grad_and_step(adapter_name=name)
    for (name, folder), rows in zip(folders.items(), CALLS, strict=True):
        alone = build(subject.base, folder)
        train(alone, [rows, rows])
        assert_same_tensors(shared.get_state_dict(adapter_name=name), alone.get_state_dict())
    assert_same_tensors(shared.get_state_dict(), shared.get_state_dict(adapter_name="b"))
    assert_same_tensors(shared.get_state_dict(adapter_name=""), base_weights)
    logps = shared.forward_only(inputs=ROWS, disable_lora=True)["logps"]
    assert compare.logp_error(logps, expected(subject.base).logps) < compare.FP32_TOLERANCE


@pytest.mark.parametrize("targets", ["all-linear", ["embed_tokens", "lm_head"]])
def test_a_new_adapter_changes_nothing_until_it_is_trained(subject, targets):
    model = TransformersModel(model_id=subject.base, mixed_precision="no")
    loss = model.forward_only(inputs=ROWS)["loss"]
    model.add_adapter_to_model("default", LoraConfig(target_modules=targets, lora_dropout=0.1))
    first, second = train(model, [ROWS, ROWS])
    assert first == pytest.approx(loss) and second < first
    assert model.forward_only(inputs=ROWS)["loss"] == model.forward_only(inputs=ROWS)["loss"]


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_padded_hugging_face_batch(subject, model, side):
    def padded(values, fill):
        return torch.nn.utils.rnn.pad_sequence(list(map(torch.as_tensor, values)), True, fill, side)

    batch = {
        "input_ids": padded([row["input_ids"] for row in ROWS], 0),
        "attention_mask": padded([[1] * len(row["input_ids"]) for row in ROWS], 0),
        "labels": padded([[-100, *row["labels"][:-1]] for row in ROWS], -100),
    }
    with pytest.raises(ValueError, match="look unshifted"):
        model.forward_backward(inputs=batch)
    exact = expected(subject.base, subject.adapter)
    logps = model.forward_backward(inputs=batch, labels_shifted=False)["logps"]
    torch.testing.assert_close(torch.stack(logps), padded([own.roll(1) for own in exact.logps], 0.0))
    assert_within(compare.tensor_errors(model.get_gradients(), exact.gradients))


def test_trajectories_processors_and_patches():
    model, seen = build(chat_model_folder()), []
    loss = model.forward_only(inputs=Template(chat_model_folder()).encode(CHAT))["loss"]
    model.apply_patch(lambda chunk: chunk.register_forward_hook(lambda *_: seen.append("forward")))
    model.set_processor(lambda rows: rows * 2)
    output = model.forward_backward(inputs=CHAT)
    assert (output["loss"], len(output["logps"]), seen) == (pytest.approx(loss), 2, ["forward"])
    model.set_template("Template", default_system="Be brief.")
    assert model.forward_only(inputs=CHAT)["loss"] != pytest.approx(loss)


def test_a_window_without_labels_is_skipped(model):
    before = model.get_state_dict()
    assert math.isnan(train(model, [fixtures.random_rows([0, 0], VOCAB)])[0])
    assert model.calculate_metric(True)["skipped steps"] == 1
    assert_same_tensors(model.get_state_dict(), before)


def test_masters_keep_updates_that_bf16_would_lose(subject):
    model = build(subject.base, mixed_precision="bf16")
    model.set_optimizer("AdamW", lr=1e-6)
    before = model.get_state_dict()["model.norm.weight"]
    train(model, [ROWS] * 3)
    moved = (model.get_state_dict()["model.norm.weight"] - before).abs()
    assert moved.median().item() == pytest.approx(3e-6, rel=0.1)


def test_fp16_lowers_its_loss_scale_until_steps_succeed(subject):
    def huge(inputs, outputs):
        return {"loss": -2000 * outputs["logps"].sum(), "num_tokens": (inputs["labels"] != -100).sum()}

    model = subject.build("fp16")
    model.set_loss(huge)
    losses = train(model, [ROWS] * 14)
    assert 0 < model.calculate_metric(True)["skipped steps"] < 12
    assert losses[1] == losses[0] > losses[-1]


class FailsOnSecondBatch(CrossEntropyLoss):
    calls = 0

    def __call__(self, inputs, outputs):
        self.calls += 1
        assert self.calls != 2, "second batch"
        return super().__call__(inputs, outputs)


def test_half_a_failed_call_never_reaches_a_step(model):
    model.forward_backward(inputs=ROWS)
    model.set_loss(FailsOnSecondBatch)
    with pytest.raises(AssertionError, match="second batch"):
        model.forward_backward(inputs=ROWS, micro_batch_size=3)
    with pytest.raises(RuntimeError, match="zero_grad"):
        model.clip_grad_and_step()
    model.zero_grad()
    assert math.isfinite(train(model, [ROWS])[0])


def test_recompute_starts_by_itself_when_memory_is_short(subject, monkeypatch):
    monkeypatch.setattr("twinkle_mcore.runtime.groups.total_memory", lambda device: 1)
    model, rows, runs = subject.build(), fixtures.random_rows([600], VOCAB), []
    model.model[0].decoder.layers[0].register_forward_hook(lambda *_: runs.append(1))
    model.forward_backward(inputs=CALLS[1])
    assert len(runs) == 1
    model.zero_grad()
    actual = compare.model_outcome(model, [rows])
    assert len(runs) == 3
    assert_within(compare.outcome_errors(actual, expected(subject.base, subject.adapter, rows)))


def test_two_adapters_interleave_their_three_calls(subject):
    model = subject.build()
    with torch.no_grad():
        model.add_adapter_to_model("other", subject.adapter)
    rows = dict(zip(("default", "other"), CALLS, strict=True))
    for name in rows:
        model.forward(inputs=rows[name], adapter_name=name)
    for name in rows:
        model.calculate_loss(adapter_name=name)
        model.backward(adapter_name=name)
        wanted = expected(subject.base, subject.adapter, rows[name]).gradients
        assert_within(compare.tensor_errors(model.get_gradients(adapter_name=name), wanted))


GROUPS = [{"params": [torch.zeros(1)], "lr": rate} for rate in (0.1, 0.2)]


class Scaled(CrossEntropyLoss):
    def __call__(self, inputs, outputs, scales):
        return {"loss": -(outputs["logps"].sum(1) * torch.tensor(scales)).mean(), "num_tokens": 0}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.forward_backward(inputs=ROWS, advantages=[1]), "advantages"),
        (lambda m: m.forward_backward(inputs=[]), "empty"),
        (lambda m: m.forward_backward(inputs="text"), "InputFeature"),
        (lambda m: m.forward_backward(inputs={"input_ids": [1, 2]}), "no `labels`"),
        (lambda m: m.forward_backward(inputs={"input_ids": [1, 2], "labels": [2]}), "`labels` has 1 entries"),
        (lambda m: m.forward_backward(inputs=[ROWS[0], {"input_ids": [1], "labels": [-1]}]), "Sample 1.*holds -1"),
        (lambda m: m.forward_backward(inputs={"input_ids": [1.5], "labels": [1]}), "integers"),
        (lambda m: m.forward_backward(inputs={"input_ids": [], "labels": []}), "no tokens"),
        (lambda m: m.forward_backward(inputs=ROWS[0] | {"pixel_values": [1]}), "only text"),
        (lambda m: m.forward_backward(inputs=ROWS, temperature=0), "temperature"),
        (lambda m: m.forward_backward(inputs=ROWS, micro_batch_size=0), "micro_batch_size"),
        (lambda m: m.forward_backward(inputs=ROWS, adapter_name="other"), "no adapter 'other'"),
        (lambda m: m.forward_backward(inputs=ROWS, adapter_name=""), "base weights"),
        (lambda m: m.backward(), "Call forward"),
        (lambda m: m.add_adapter_to_model("", {}), "not empty"),
        (lambda m: m.add_adapter_to_model("default", {}), "already"),
        (lambda m: m.set_optimizer("AdamW", learning_rate=1), "learning_rate"),
        (lambda m: m.set_optimizer("default", momentum=1), "momentum"),
        (lambda m: m.set_optimizer("Lion"), "Lion"),
        (lambda m: m.set_optimizer("LBFGS"), "LBFGS"),
        (lambda m: m.set_lr_scheduler("CosineWarmupScheduler", warmup=1), "warmup"),
        (lambda m: m.set_loss("NoSuchLoss"), "NoSuchLoss"),
        (lambda m: m.step({"rate": 1}), "rate"),
        (lambda m: m.step({"lr": math.nan}), "lr must be a finite number"),
        (lambda m: m.step({"betas": (0.9, 1.5)}), "below 1"),
        (lambda m: m.set_optimizer(torch.optim.SGD(GROUPS)), "groups differ in lr"),
        (lambda m: m.add_adapter_to_model("new", {"lora_alpha": "16"}), "lora_alpha"),
        (lambda m: m.add_adapter_to_model("new", {"use_rslora": "false"}), "use_rslora"),
        (lambda m: (m.set_loss(Scaled), m.forward_backward(inputs=ROWS, scales=[1, 2])), "scales has 2 entries"),
        (lambda m: m.clip_grad_and_step(-1), "max_grad_norm"),
        (lambda m: MegatronModel(m.model_id, mixed_precision="fp4"), "fp4"),
        (lambda m: MegatronModel(m.model_id, remote_group="model"), "remote_group"),
        (lambda m: MegatronModel(m.model_id, ddp_config={"nccl_ub": True}), "nccl_ub"),
        (lambda m: MegatronModel(m.model_id, requires_grad=False).forward_backward(inputs=ROWS), "requires_grad=False"),
    ],
)
def test_bad_arguments_are_named_and_lose_nothing(model, call, message):
    gradients = compare.model_outcome(model, CALLS[1:]).gradients
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        call(model)
    assert_same_tensors(model.get_gradients(), gradients)
