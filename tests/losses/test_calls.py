"""What a call does with a loss's keywords, and the metrics that come of it."""

import functools
import math
import os
import re
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast

from tests.losses.helpers import mean_of, noise, padded, padded_inputs, pairs_of
from tests.support.models import adapter_folder, assert_within, build, chat_model_folder, model_folder
from twinkle_mcore.data_format import SampledSequence, SampleResponse
from twinkle_mcore.loss import LOSSES, DPOLoss, GRPOLoss, ORPOLoss
from twinkle_mcore.metric import DPOMetric
from twinkle_mcore.verify.compare import tensor_errors

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ROWS = pairs_of([(6, 2), (3, 9)])
INPUTS = padded_inputs(ROWS)
MASK = INPUTS["labels"] != -100
ONES = [1.0] * 4
PACKED = {"input_ids": [3, 4, 5, 6], "labels": [4, -100, 6, -100], "position_ids": [0, 1, 0, 1]}
UNLABELLED = {"input_ids": [3, 4], "labels": [-100, -100]}
TOP = padded([torch.zeros(len(row["labels"]), 2, dtype=torch.long) for row in ROWS])


@functools.cache
def _model():
    return build(model_folder("llama"), adapter_folder(model_folder("llama")))


@pytest.fixture
def model():
    _model().zero_grad()
    _model().calculate_metric(True)
    _model().calculate_metric(False)
    return _model()


@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(1, 6), st.integers(1, 6)), min_size=1, max_size=3), st.integers(0, 99))
def test_every_form_of_a_keyword_gives_the_same_loss(counts, seed):
    rows = pairs_of(counts, seed=seed)
    inputs = padded_inputs(rows)
    mask = inputs["labels"] != -100
    outputs, grid = {"logps": -noise(*mask.shape, seed=seed).abs()}, -noise(*mask.shape, seed=seed + 1).abs()
    forms = [
        grid.where(mask, math.nan),
        grid.numpy(),
        [values[labelled].tolist() for values, labelled in zip(grid, mask, strict=True)],
        [values[: len(row["labels"])] for values, row in zip(grid, rows, strict=True)],
    ]
    policy = [GRPOLoss(beta=1)(inputs, outputs, advantages=form, old_logps=form, ref_logps=form) for form in forms]
    references = [{"ref_logps": form} for form in (*forms, (grid * mask).sum(1))] + [{"ref_outputs": {"logps": grid}}]
    preference = [DPOLoss()(inputs, outputs, **keywords) for keywords in references]
    for first, *others in (policy, preference):
        torch.testing.assert_close(others, [first] * len(others))


def test_padded_unshifted_inputs_take_keywords_in_their_own_positions(model):
    model.set_loss("GRPOLoss")
    old = -5 + noise(*MASK.shape, seed=0)
    loss = model.forward_only(inputs=ROWS, advantages=ONES, old_logps=old)["loss"]
    left_padded = {name: torch.nn.functional.pad(values, (2, 0)) for name, values in INPUTS.items()}
    left_padded["labels"] = torch.nn.functional.pad(INPUTS["labels"][:, :-1], (3, 0), value=-100)
    moved = torch.nn.functional.pad(old[:, :-1], (3, 0))
    output = model.forward_only(inputs=left_padded, labels_shifted=False, advantages=ONES, old_logps=moved)
    assert output["loss"] == pytest.approx(loss)


@pytest.mark.parametrize(
    ("loss", "call", "message"),
    [
        (GRPOLoss(), {}, "needs the keyword `advantages`"),
        (GRPOLoss(), {"advantages": ONES, "advantage": 1}, "unexpected keyword argument 'advantage'"),
        (GRPOLoss(beta=0.1), {"advantages": ONES}, "beta > 0 needs the keyword `ref_logps`"),
        (GRPOLoss(importance_cap=2), {"advantages": ONES}, "`sampler_logps`"),
        (GRPOLoss(), {"advantages": ONES[:3]}, "4 samples, but has 3 entries"),
        (GRPOLoss(), {"advantages": [1, 2, math.nan, 3]}, "sample 2 holds a value that is not finite"),
        (GRPOLoss(), {"advantages": [1, None, 2, 3]}, "sample 1 must hold only numbers"),
        (GRPOLoss(), {"advantages": ONES, "old_logps": [[-1.0] * 6] * 4}, "sample 1 has 6 values.* 2 labels"),
        (GRPOLoss(), {"advantages": ONES, "old_logps": [[[(7, -1.0)]] * 6] * 4}, "a number or a flat list"),
        (GRPOLoss(), {"advantages": ONES, "old_logps": torch.zeros(4, 9)}, "sample 0 has 9 values"),
        (GRPOLoss(), {"inputs": [PACKED], "advantages": [1]}, "packed row"),
        (DPOLoss(), {}, "needs `ref_outputs`"),
        (DPOLoss(), {"ref_chosen_logps": [1, 2]}, "not ref_chosen_logps"),
        (DPOLoss(), {"ref_chosen_logps": ONES, "ref_rejected_logps": ONES}, "2 pairs"),
        (DPOLoss(), {"ref_outputs": ONES}, "a result of forward_only"),
        (DPOLoss(reference_free=True), {"ref_logps": ONES}, "takes no `ref_logps`"),
        (ORPOLoss(), {"inputs": ROWS[:3]}, "odd number"),
        (ORPOLoss(), {"inputs": [PACKED, PACKED]}, "packed row"),
        (ORPOLoss(), {"inputs": [ROWS[0], UNLABELLED]}, "rejected one of its pair, has no label"),
        ("GKDLoss", {}, "needs `teacher=`"),
        ("GKDLoss", {"teacher_logits": ONES}, "a matrix for each sample"),
        ("GKDLoss", {"teacher_topk_logprobs": TOP, "teacher_topk_indices": TOP + 211}, "vocabulary of 211"),
        ("GKDLoss", {"teacher_topk_logprobs": TOP[..., :1], "teacher_topk_indices": TOP}, "same shape"),
    ],
)
def test_bad_keywords_are_refused_before_the_model_runs(model, loss, call, message, monkeypatch):
    model.set_loss(loss)
    monkeypatch.setattr(model.model[0], "forward", None)
    with pytest.raises((TypeError, ValueError), match=message):
        model.forward_backward(**{"inputs": ROWS} | call)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("GRPOLoss", {"epsilon": -1}),
        ("GRPOLoss", {"importance_cap": 0}),
        ("PPOLoss", {"loss_agg_mode": "sum"}),
        ("SAPOLoss", {"epsilon": 0.2}),
        ("DPOLoss", {"beta": 0}),
        ("DPOLoss", {"label_smoothing": 0.1, "loss_type": "ipo"}),
        ("GKDLoss", {"beta": 2}),
        ("GKDLoss", {"teacher": "a/model"}),
    ],
)
def test_bad_settings_are_named(name, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        LOSSES[name](**options)


def test_a_pair_loss_cannot_follow_a_forward_pass_that_may_have_split_pairs(model):
    model.set_loss("CrossEntropyLoss")
    model.forward(inputs=ROWS, micro_batch_size=2)
    model.set_loss("SimPOLoss")
    with pytest.raises(RuntimeError, match="call set_loss before"):
        model.calculate_loss()


def test_extreme_scores_stay_finite():
    logps = torch.zeros(MASK.shape, requires_grad=True)
    policy = GRPOLoss()(INPUTS, {"logps": logps}, advantages=[-1] * 4, old_logps=[-500] * 4)
    assert mean_of(policy).item() == pytest.approx(math.exp(20))
    assert torch.autograd.grad(policy["loss"] + ORPOLoss()(INPUTS, {"logps": logps})["loss"], logps)[0].isfinite().all()


def test_dpo_with_the_adapter_off_as_its_reference(model):
    model.set_loss("DPOLoss", beta=0.3)
    reference = model.forward_only(inputs=ROWS, disable_lora=True)
    assert reference["loss"] is None and model.calculate_metric(False) == {}
    output = model.forward_backward(inputs=ROWS, ref_outputs=reference)
    chosen, rejected = 0.3 * (padded(output["logps"]) - padded(reference["logps"])).sum(1).view(2, 2).T
    wanted = {"chosen": chosen, "rejected": rejected, "margins": chosen - rejected, "accuracies": chosen > rejected}
    wanted = {f"rewards/{name}": values.float().mean().item() for name, values in wanted.items()}
    alone = DPOMetric(beta=0.3)
    alone.accumulate(ROWS, output, ref_outputs=reference)
    metrics = model.calculate_metric(True)
    assert alone.calculate() == {name: metrics[name] for name in wanted} == pytest.approx(wanted, abs=1e-5)
    assert output["loss"] == pytest.approx(-(chosen - rejected).sigmoid().log().mean().item(), rel=1e-5)


@pytest.mark.parametrize(("name", "weights"), [("SimPOLoss", (2 / 3, 1 / 3)), ("CPOLoss", (1 / 2, 1 / 2))])
def test_a_window_weighs_pairs_alike_but_calls_alike_if_the_loss_has_two_terms(model, name, weights):
    model.set_loss(name)
    calls, apart = (ROWS, pairs_of([(4, 5)], seed=1)), []
    for rows in calls:
        model.forward_backward(inputs=rows)
        apart.append(model.get_gradients())
        model.zero_grad()
    for rows in calls:
        model.forward_backward(inputs=rows)
    wanted = {key: weights[0] * apart[0][key] + weights[1] * apart[1][key] for key in apart[0]}
    assert_within(tensor_errors(model.get_gradients(), wanted))


def test_grpo_reports_the_gap_to_the_sampler(model):
    model.set_loss("GRPOLoss", importance_cap=1.5)
    logps = model.forward_only(inputs=ROWS, temperature=0.7)["logps"]
    call = {"inputs": ROWS, "temperature": 0.7, "advantages": [1, 1, -1, 1]}
    model.forward_backward(**call, old_logps=logps, ref_logps=logps, sampler_logps=logps)
    metrics = model.calculate_metric(True)
    assert metrics["policy/ratio"] == pytest.approx(1, abs=1e-5)
    assert max(metrics[name] for name in ("policy/ref_kl", "policy/clipped", "sampler/logp_gap_max")) < 1e-5

    old = [values - 0.5 for values in logps]
    model.forward_backward(**call, old_logps=old, sampler_logps=[old[0] - 0.6, old[1] + 0.2, *old[2:]])
    wanted = {"policy/ratio": math.exp(0.5), "policy/clipped": 17 / 20, "policy/old_kl": math.exp(0.5) - 1.5}
    wanted |= {"sampler/logp_gap": 4 / 20, "sampler/logp_gap_max": 0.6, "sampler/truncated": 6 / 20}
    metrics = model.calculate_metric(True)
    assert {name: metrics[name] for name in wanted} == pytest.approx(wanted, abs=1e-5)

    model.set_loss("CrossEntropyLoss")
    model.forward_only(inputs=ROWS)
    assert list(model.calculate_metric(False)) == ["loss"]


def test_a_teacher_must_know_the_students_tokens(model, tmp_path):
    model.set_loss("GKDLoss", teacher=build(model_folder("llama", vocab_size=50)))
    with pytest.raises(ValueError, match=r"In the teacher: .* vocabulary of 50"):
        model.forward_backward(inputs=ROWS)
    words = Tokenizer(WordLevel({f"word{number}": number for number in range(50)}, "word0"))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="word1").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="another tokenizer"):
        build(chat_model_folder()).set_loss("GKDLoss", teacher=build(model_folder("llama"), tokenizer_id=tmp_path))


def published(heading, next_heading):
    if not (pages := os.environ.get("TWINKLE_EXAMPLES")):
        pytest.skip("set TWINKLE_EXAMPLES to a folder with Twinkle's cookbook.txt")
    section = Path(pages, "cookbook.txt").read_text("utf-8").partition(f"\n{heading}\n")[2].partition(next_heading)[0]
    return re.sub(r"\btwinkle\b", "twinkle_mcore", section[section.index("from twinkle") :])


def test_the_published_gkd_program():
    teacher = chat_model_folder("qwen3_5")
    program = published("GKD Training", "Megatron Training").replace("ms://Qwen/Qwen3.5-72B", str(teacher))
    batch = [{"messages": [{"role": "user", "content": "A colour?"}, {"role": "assistant", "content": "Teal."}]}]
    names = {"dataloader": [batch]}
    exec(program.replace("ms://Qwen/Qwen3.5-4B", str(chat_model_folder("qwen3_5_text"))), names)
    before = names["student"].calculate_metric(True)["loss"]
    assert 0 < names["student"].forward_only(inputs=batch)["loss"] < before


def test_the_published_custom_reward():
    names = {}
    exec(published("Custom Reward Function", "Using HuggingFace Models"), names)
    rows = [{"messages": [{"role": "assistant", "content": text}]} for text in ("That is correct.", "No.")]
    responses = [SampleResponse([SampledSequence("stop", [1], new_input_feature=row)]) for row in rows]
    assert names["MyCustomReward"]()(rows, []) == names["MyCustomReward"]()(responses, []) == [1.0, 0.0]
