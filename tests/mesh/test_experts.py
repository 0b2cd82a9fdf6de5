"""Experts on meshes: gradients, the auxiliary loss, loads, experts without tokens, and checkpoints."""

import pytest

from tests.support.experts import COEFFICIENT, balanced_reference, subject_of
from tests.support.layouts import mesh_of
from tests.support.models import (
    ROWS,
    assert_within,
    build,
    expected,
    model_folder,
    reference_weights,
    train,
)
from tests.support.ranks import run_ranks
from twinkle_mcore.verify import checks, compare

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TWO_TOKENS = [{"input_ids": [5, 9], "labels": [9, 4]}]  # for at most 4 of the 6 experts in each of 2 layers


def _balanced(layout, subject, exact, recompute):
    model = subject.build(
        device_mesh=mesh_of(layout), router_aux_loss_coef=COEFFICIENT, recompute_granularity=recompute, token_budget=96
    )
    check = checks.check_exact(subject, model, exact)
    loads = model.forward_only(inputs=compare.own_share(model, ROWS))["expert_load"]
    return check, model.calculate_metric(True), loads


def _both_kinds(layout, lora, full):
    return [_balanced(layout, *lora, "full"), _balanced(layout, *full, None)]


@pytest.mark.parametrize(
    ("layout", "family"),
    [
        ("", "mixtral"),
        ("dp2 x ep2", "granitemoe"),
        ("tp2 x etp2", "deepseek_v3"),
        ("cp3 x ep3", "qwen3_moe"),
        ("fsdp4 x ep2", "qwen3_moe"),
        ("dp2 x tp2 x ep2 x etp2", "mixtral"),
        ("fsdp2 x tp2 x etp2", "granitemoe"),
        ("pp2 x dp2 x ep2", "deepseek_v3"),
    ],
)
def test_gradients_with_the_auxiliary_loss_and_the_loads(layout, family):
    references = [balanced_reference(family, kind) for kind in ("lora", "full")]
    cases = [(subject_of(family, kind), own[0]) for kind, own in zip(("lora", "full"), references, strict=True)]
    for results in run_ranks(mesh_of(layout).world_size, _both_kinds, layout, *cases):
        for (check, metrics, loads), (_, auxiliary, tokens) in zip(results, references, strict=True):
            assert check.passed, check
            assert loads.equal(tokens) and metrics["aux_loss"] == pytest.approx(auxiliary, rel=1e-5)
            assert metrics["expert_load_max"] == pytest.approx(float((tokens.T / tokens.double().mean(1)).max()))


def _two_tokens(layout, subjects):
    models = [subject.build(device_mesh=mesh_of(layout)) for subject in subjects]
    return [(compare.model_outcome(model, [TWO_TOKENS]), model.calculate_metric(True)) for model in models]


@pytest.mark.parametrize("layout", ["dp2 x ep2", "fsdp3 x tp2 x ep6"])
def test_experts_and_ranks_that_get_no_token(layout):
    subjects = [subject_of("mixtral", kind) for kind in ("lora", "full")]
    for results in run_ranks(mesh_of(layout).world_size, _two_tokens, layout, subjects):
        for subject, (outcome, metrics) in zip(subjects, results, strict=True):
            assert_within(compare.outcome_errors(outcome, expected(subject.base, subject.adapter, TWO_TOKENS)))
            assert metrics["idle_experts"] >= 4


def _a_step_on_each_mesh(layouts, subject, folder):
    for index, layout in enumerate(layouts):
        model = subject.build(device_mesh=mesh_of(layout))
        if index:
            model.resume_from_checkpoint(folder / "state")
        train(model, [ROWS])
        model.save("state", folder, save_optimizer=True)
    return model.get_state_dict(), checks.check_export(subject, model, folder)


@pytest.mark.parametrize("kind", ["lora", "full"])
def test_training_moves_between_expert_meshes_and_exports(kind, tmp_path):
    subject, layouts = subject_of("deepseek_v3", kind), ["dp4 x ep2", "fsdp4 x ep2", "dp2 x tp2 x ep2 x etp2"]
    weights, export = run_ranks(4, _a_step_on_each_mesh, layouts, subject, tmp_path)[0]
    assert_within(compare.tensor_errors(weights, reference_weights(subject.base, subject.adapter, [ROWS] * 3)[0]))
    assert export.passed, export


def test_what_experts_refuse():
    base = model_folder("mixtral")
    with pytest.raises(ValueError, match="no experts, so router_aux_loss_coef"):
        build(model_folder("llama"), router_aux_loss_coef=0.1)
    with pytest.raises(ValueError, match="no lora_dropout on experts"):
        build(base, {"target_modules": "all-linear", "lora_dropout": 0.1})
    with pytest.raises(
        ValueError, match=r"ep_size=4 does not divide this model's 6 experts. Sizes that work: 1, 2, 3, 6"
    ):
        build(base)._backbone.architecture.check_mesh(mesh_of("dp4 x ep4"))
