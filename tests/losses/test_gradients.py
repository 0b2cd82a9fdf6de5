"""Every loss through the model, against the same loss on the whole batch of Hugging Face + PEFT's outputs."""

import functools
import math
from typing import NamedTuple

import pytest
import torch

from tests.losses.helpers import mean_of, noise, padded, padded_inputs, pairs_of
from tests.support.layouts import mesh_of
from tests.support.models import adapter_folder, assert_within, build, model_folder
from tests.support.ranks import run_ranks
from twinkle_mcore.loss import LOSSES
from twinkle_mcore.verify import compare, oracle

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
# The long pairs come first, so the planner moves samples to the second data rank.
ROWS = pairs_of([(30, 11), (17, 25), (0, 0), (1, 3)])
INPUTS = padded_inputs(ROWS)
MASK = INPUTS["labels"] != -100
TEMPERATURE = 0.7
POLICY = ("advantages", "old_logps", "ref_logps")
CASES = {
    "GRPO": ("GRPOLoss", {"beta": 0.1, "entropy_coef": 0.2, "importance_cap": 1.1}, (*POLICY, "sampler_logps")),
    "GSPO": ("GSPOLoss", {}, POLICY),
    "BNPO": ("BNPOLoss", {}, POLICY),
    "PPO": ("PPOLoss", {}, ("advantages",)),
    "DRGRPO": ("DRGRPOLoss", {"max_completion_length": 32}, POLICY),
    "CISPO": ("CISPOLoss", {}, POLICY),
    "SAPO": ("SAPOLoss", {"tau_neg": 1.5}, POLICY),
    "DPO": ("DPOLoss", {"sft_weight": 0.3}, ("ref_logps",)),
    "SimPO": ("SimPOLoss", {}, ()),
    "CPO": ("CPOLoss", {}, ()),
    "ORPO": ("ORPOLoss", {}, ()),
    "GKD logits": ("GKDLoss", {"chunk_size": 16}, ("teacher_logits",)),
    "GKD top": ("GKDLoss", {"beta": 0}, ("teacher_topk_logprobs", "teacher_topk_indices")),
    "GKD teacher": ("GKDLoss", {"beta": 0.3, "temperature": 2.0, "chunk_size": 16}, ()),
}


class Subject(NamedTuple):
    student: tuple
    teacher: tuple
    keywords: dict
    exact: dict  # by case: the loss and the outcome


def reference_outputs(reference):
    logits = reference(input_ids=INPUTS["input_ids"], use_cache=False).logits.double() / TEMPERATURE
    every = logits.log_softmax(2)
    logps = every.gather(2, INPUTS["labels"].clamp(min=0)[..., None])[..., 0] * MASK
    return {"logits": logits, "logps": logps, "entropies": -(every.exp() * every).sum(2)}


def unpadded(grid):
    return [values[: len(row["labels"])].detach().float() for values, row in zip(grid, ROWS, strict=True)]


def subject_of(student, teacher, cases):
    reference = oracle.load_reference(*student)
    outputs, tensors = reference_outputs(reference), oracle.trained_tensors(reference)
    theirs = reference_outputs(oracle.load_reference(*teacher))["logits"].detach()
    old, ref, sampler = (outputs["logps"].detach() + 0.3 * noise(*MASK.shape, seed=seed) for seed in range(3))
    best, indices = theirs[..., :211].log_softmax(2).topk(5)
    keywords = {
        "advantages": noise(len(ROWS), seed=3).tolist(),
        "old_logps": [values[labelled].tolist() for values, labelled in zip(old, MASK, strict=True)],
        "ref_logps": unpadded(ref),
        "sampler_logps": unpadded(sampler),
        "teacher_logits": unpadded(theirs),
        "teacher_topk_logprobs": unpadded(best),
        "teacher_topk_indices": [values[labelled] for values, labelled in zip(indices, MASK, strict=True)],
    }
    exact = {}
    for case in cases:
        name, options, used = CASES[case]
        given = {key: keywords[key] for key in used or ["teacher_logits"] * (name == "GKDLoss")}
        value = mean_of(LOSSES[name](**options)(INPUTS, outputs, **given))
        gradients = torch.autograd.grad(value, list(tensors.values()), retain_graph=True)
        exact[case] = (
            value.item(),
            oracle.Outcome(unpadded(outputs["logps"]), dict(zip(tensors, gradients, strict=True))),
        )
    return Subject(student, teacher, keywords, exact)


@functools.cache
def subjects():
    """Between them, on both sides: LoRA on the head, a tied head, a soft cap, a divisor, and the wider vocabulary."""
    llama = model_folder("llama")
    lora = llama, adapter_folder(llama, target_modules=["q_proj", "down_proj", "lm_head"])
    capped, divided = (model_folder("gemma3_text", vocab_size=223), None), (model_folder("granite"), None)
    return {
        "lora": subject_of(lora, capped, CASES),
        "capped": subject_of(capped, divided, ["GKD teacher"]),
        "divided": subject_of(divided, lora, ["GKD teacher", "ORPO"]),
    }


def errors_on(subject, cases, layout="", teacher_layout="", **call):
    model = build(*subject.student, device_mesh=mesh_of(layout))
    teacher = build(*subject.teacher, device_mesh=mesh_of(teacher_layout), requires_grad=False)
    errors = {}
    for case in cases:
        name, options, used = CASES[case]
        model.set_loss(name, **options, **{"teacher": teacher} if case == "GKD teacher" else {})
        own = {key: compare.own_share(model, subject.keywords[key]) for key in used}
        output = model.forward_backward(inputs=compare.own_share(model, ROWS), temperature=TEMPERATURE, **own, **call)
        actual = oracle.Outcome(compare.all_logps(model, output["logps"]), model.get_gradients())
        loss, exact = subject.exact[case]
        found = compare.outcome_errors(actual, exact) | {"loss": abs(output["loss"] / loss - 1)}
        errors |= {f"{layout} {case}: {what}": error for what, error in found.items()}
        model.zero_grad()
    return errors


@pytest.mark.parametrize(("kind", "size"), [("lora", None), ("lora", 1), ("capped", 3), ("divided", None)])
def test_one_process(kind, size):
    subject = subjects()[kind]
    assert_within(errors_on(subject, subject.exact, micro_batch_size=size))


def _metrics_after_a_refusal(subject, layout):
    model = build(*subject.student, device_mesh=mesh_of(layout))
    model.set_loss("GRPOLoss")
    rows = ROWS[:3]  # none for the last of four data ranks
    with pytest.raises(ValueError, match="not finite"):
        model.forward_only(inputs=compare.own_share(model, rows), advantages=compare.own_share(model, [1, math.inf, 1]))
    own = {key: compare.own_share(model, subject.keywords[key][:3]) for key in POLICY}
    model.forward_only(inputs=compare.own_share(model, rows), **own)
    return model.calculate_metric(False)


def _on_meshes(subjects):
    return _metrics_after_a_refusal(subjects["lora"], "dp4"), {
        **errors_on(subjects["lora"], CASES, "dp2 x cp2", "tp2 x pp2"),
        **errors_on(subjects["lora"], ["GRPO", "DPO", "GKD top", "GKD teacher"], "tp2+sp x pp2", "dp2 x cp2"),
        **errors_on(subjects["capped"], ["GKD teacher"], "dp2 x tp2", "fsdp2 x tp2", micro_batch_size=1),
        **errors_on(subjects["divided"], ["GKD teacher", "ORPO"], "fsdp4", "dp2 x tp2+sp"),
    }


def test_four_ranks():
    wanted = _metrics_after_a_refusal(subjects()["lora"], "")
    for metrics, errors in run_ranks(4, _on_meshes, subjects()):
        assert metrics == pytest.approx(wanted, rel=1e-4)
        assert_within(errors)


@pytest.mark.parametrize("case", ["CPO", "GKD teacher"])
def test_forward_loss_and_backward_in_three_calls(case):
    subject, (name, options, _) = subjects()["lora"], CASES[case]
    model, (loss, exact) = build(*subject.student), subject.exact[case]
    model.add_metric("Accuracy")
    model.set_loss(name, **options, **{"teacher": build(*subject.teacher)} if name == "GKDLoss" else {})
    model.check_memory([20, 9])
    model.forward(inputs=ROWS, temperature=TEMPERATURE, micro_batch_size=2)
    assert model.calculate_loss() == pytest.approx(loss, rel=1e-5)
    model.backward()
    assert_within(compare.tensor_errors(model.get_gradients(), exact.gradients))


def test_a_teacher_also_serves_the_loss_alone():
    teacher = build(*subjects()["lora"].teacher)
    outputs = {"logits": noise(*MASK.shape, 211, seed=0)}
    logits = padded(teacher.forward_only(inputs=ROWS, return_logits=True)["logits"])
    wanted = LOSSES["GKDLoss"]()(INPUTS, outputs, teacher_logits=logits)
    torch.testing.assert_close(LOSSES["GKDLoss"](teacher=teacher)(INPUTS, outputs), wanted)


def test_no_logits_are_kept_for_the_backward_pass():
    subject, widths = subjects()["lora"], set()
    model = build(*subject.student)
    model.set_loss("GKDLoss", teacher=build(*subject.teacher), chunk_size=16)

    def note(tensor):
        widths.update(tensor.shape[-1:])
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model.forward(inputs=ROWS)
    assert 40 in widths and not widths & {211, 223}


def test_a_sample_weighs_in_the_experts_loss_as_in_the_main_one():
    model = build(model_folder("mixtral"), router_aux_loss_coef=0.5)
    rows = [row for row, labelled in zip(ROWS, MASK, strict=True) if labelled.any()]
    alone = torch.tensor([model.forward_only(inputs=row)["aux_loss"] for row in rows])
    labels = MASK.sum(1)[MASK.any(1)]
    for name in ("GRPOLoss", "DRGRPOLoss", "CISPOLoss", "SimPOLoss", "ORPOLoss"):
        model.set_loss(name)
        given = {"advantages": [1.0] * len(ROWS)} if LOSSES[name].require_keywords else {}
        wanted = (alone * labels).sum() / labels.sum() if name == "CISPOLoss" else alone.mean()
        assert model.forward_only(inputs=ROWS, micro_batch_size=4, **given)["aux_loss"] == pytest.approx(wanted.item())
