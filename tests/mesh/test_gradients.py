"""Every mesh gives the oracle's gradients, on gloo with the code that runs on NCCL."""

import functools

import pytest
import torch

from tests.support.layouts import mesh_of
from tests.support.models import (
    CALLS,
    ROWS,
    VOCAB,
    adapter_folder,
    assert_within,
    build,
    expected,
    model_folder,
    reference_weights,
    train,
)
from tests.support.ranks import run_ranks
from twinkle_mcore.loss import Loss
from twinkle_mcore.verify import checks, compare, fixtures, oracle

LAYOUTS = [
    ("dp2", "llama"),
    ("tp2", "llama"),
    ("tp2+sp", "qwen3"),
    ("pp2", "qwen3"),
    ("pp3", "qwen2"),
    ("pp2 x vpp2", "llama"),
    ("cp2", "qwen2"),
    ("sp3", "llama"),
    ("ulysses2 x dp2", "qwen3"),
    ("fsdp2", "qwen3"),
    ("fsdp3", "llama"),
    ("tp4", "qwen3"),
    ("tp8+sp", "llama"),
    ("tp4+sp x dp2", "qwen2"),
    ("tp2 x dp2", "qwen3"),
    ("tp2+sp x pp2", "llama"),
    ("tp2 x cp2", "qwen2"),
    ("tp2+sp x cp2", "qwen3"),
    ("pp2 x cp2", "qwen3"),
    ("pp2 x vpp2 x dp2", "qwen3"),
    ("pp4", "qwen3"),
    ("fsdp2 x dp2", "qwen2"),
    ("fsdp2 x cp2", "llama"),
    ("fsdp2 x tp2+sp", "qwen3"),
    ("fsdp2 x pp2", "qwen3"),
    ("fsdp2 x pp2 x vpp2", "qwen2"),
    ("tp2 x pp2 x dp2", "qwen3"),
    ("tp2+sp x pp2 x cp2", "llama"),
]
# Adapters on the embedding and the head, and whole copies of a norm, a bias and part of a fused weight.
EVERYTHING = {
    "target_modules": ["embed_tokens", "lm_head", "q_proj", "v_proj", "gate_proj", "up_proj", "down_proj"],
    "modules_to_save": ["k_proj", "o_proj", "input_layernorm", "norm"],
    "rank_pattern": {"v_proj": 2},
}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@functools.cache
def subject_and_reference(family, kind):
    base = model_folder(family, num_hidden_layers=5)
    adapter = None if kind == "full" else adapter_folder(base, **(EVERYTHING if kind == "everything" else {}))
    return checks.Subject(base, adapter, CALLS), expected(base, adapter)


def _check_layout(layout, cases):
    found = {}
    for kind, (subject, exact) in cases.items():
        for recompute in (None, "full") if kind != "everything" else ("selective",):
            model = subject.build(device_mesh=mesh_of(layout), recompute_granularity=recompute)
            found[kind, recompute] = checks.check_exact(subject, model, exact)
    return found


@pytest.mark.parametrize(("layout", "family"), LAYOUTS)
def test_gradients_equal_the_oracles(layout, family):
    cases = {kind: subject_and_reference(family, kind) for kind in ("lora", "full", "everything")}
    for found in run_ranks(mesh_of(layout).world_size, _check_layout, layout, cases):
        assert len(found) == 5
        assert not {case: check.worst for case, check in found.items() if not check.passed}


def _three_steps(layout, subject, options):
    """Each step sums its gradients in another way: by windows, by repeated calls, and with a look in between."""
    model = subject.build(device_mesh=mesh_of(layout), **options)
    train(model, CALLS, gradient_accumulation_steps=2)
    for rows in CALLS:
        model.forward_backward(inputs=compare.own_share(model, rows), gradient_accumulation_steps=1)
        model.forward_only(inputs=compare.own_share(model, rows))
    model.clip_grad_and_step()
    for rows in CALLS:
        model.forward_backward(inputs=compare.own_share(model, rows))
        model.clip_grad_norm()
    model.clip_grad_and_step()
    logps = compare.all_logps(model, model.forward_only(inputs=compare.own_share(model, ROWS))["logps"])
    copies = {
        shard.parts[0].name: shard.parameter.detach().clone()
        for shard in model._slots.get(None).shards
        if shard.replicated and model.device_mesh.fsdp_world_size == 1
    }
    return model.get_state_dict(), logps, copies


@pytest.mark.parametrize("kind", ["lora", "full"])
@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("dp3", {"ddp_config": {"bucket_size": 3000}}),
        ("dp2 x tp2+sp", {"use_distributed_optimizer": False}),
        ("dp2 x pp2 x vpp2", {"ddp_config": {"bucket_size": 3000}}),
        ("dp2 x pp2", {"ddp_config": {"overlap_grad_reduce": False}, "offload_optimizer": True}),
        ("fsdp2 x pp2", {}),
        ("fsdp2 x dp2 x tp2+sp", {}),
    ],
    ids=str,
)
def test_trained_weights_equal_the_oracles(layout, options, kind):
    subject, _ = subject_and_reference("qwen3", kind)
    weights, logps = reference_weights(subject.base, subject.adapter, [ROWS] * 3)
    first_copies = {}
    for own_weights, own_logps, copies in run_ranks(mesh_of(layout).world_size, _three_steps, layout, subject, options):
        assert_within(
            {"log-probs": compare.logp_error(own_logps, logps), **compare.tensor_errors(own_weights, weights)}
        )
        assert all(first_copies.setdefault(name, values).equal(values) for name, values in copies.items())


def _outcome(layout, subject, calls):
    return compare.model_outcome(subject.build(device_mesh=mesh_of(layout)), calls)


@pytest.mark.parametrize("layout", ["cp2", "dp4", "fsdp2 x pp2"])
def test_ranks_without_labels_or_samples(layout):
    subject, _ = subject_and_reference("llama", "lora")
    ids = fixtures.random_rows([40], VOCAB)[0]["input_ids"]
    last_only = {"input_ids": ids, "labels": [-100] * (len(ids) - 1) + [5]}
    calls = [[last_only], fixtures.random_rows([0], VOCAB)]
    exact = expected(subject.base, subject.adapter, [row for call in calls for row in call])
    for outcome in run_ranks(mesh_of(layout).world_size, _outcome, layout, subject, calls):
        assert_within(compare.outcome_errors(outcome, exact))


def test_a_stage_with_nothing_to_train():
    base = model_folder("llama")
    for layer in (0, 1):
        subject = checks.Subject(
            base, adapter_folder(base, target_modules=["k_proj"], layers_to_transform=[layer]), CALLS
        )
        for outcome in run_ranks(8, _outcome, "pp2 x tp4", subject, CALLS):
            assert_within(compare.outcome_errors(outcome, expected(base, subject.adapter)))


class WeightedWithLogits(Loss):
    """A mean over samples that needs whole samples, their own keywords and their logits."""

    require_logits = True

    def __call__(self, inputs, outputs, weights):
        spread = (outputs["logits"].square().mean(-1) * inputs["attention_mask"]).sum(1)
        per_sample = torch.tensor(weights) * outputs["logps"].sum(1).square() + spread
        return {"loss": per_sample.mean(), "num_tokens": 0}


LABELLED = fixtures.random_rows([50, 41, 33, 3, 1, 2], VOCAB)
WEIGHTS = [0.5, -1.0, 2.0, 0.0, 3.0, 1.5]


def _own_loss(layout, subject, three_calls):
    model = subject.build(device_mesh=mesh_of(layout), token_budget=64)
    model.set_loss(WeightedWithLogits)
    model.add_metric("Accuracy")
    rows, weights = compare.own_share(model, LABELLED), compare.own_share(model, WEIGHTS)
    if three_calls:
        output = model.forward(inputs=rows, return_logits=True)
        output["loss"] = model.calculate_loss(weights=weights)
        model.backward()
    else:
        output = model.forward_backward(inputs=rows, weights=weights, return_logits=True)
    logits = compare.all_logps(model, output["logits"])
    return output["loss"], logits, model.get_gradients(), model.calculate_metric(True)


@pytest.mark.parametrize(
    ("layout", "kind", "three_calls"),
    [
        ("", "everything", False),
        ("", "full", True),
        ("dp2 x cp2 x tp2+sp", "everything", True),
        ("fsdp2", "full", True),
        ("dp2 x pp2", "full", False),
    ],
)
def test_a_users_loss_with_keywords_logits_and_metrics(layout, kind, three_calls):
    subject, _ = subject_and_reference("qwen3", kind)
    reference = oracle.load_reference(subject.base, subject.adapter)
    logits = [reference(input_ids=torch.tensor([row["input_ids"]])).logits[0] for row in LABELLED]
    terms = zip(WEIGHTS, LABELLED, logits, strict=True)
    loss = (
        sum(w * oracle.row_logps(reference, row).sum().square() + z.square().mean(-1).sum() for w, row, z in terms) / 6
    )
    loss.backward()
    gradients = {name: tensor.grad for name, tensor in oracle.trained_tensors(reference).items()}
    correct = sum(
        int((z.argmax(-1) == torch.tensor(row["labels"])).sum()) for row, z in zip(LABELLED, logits, strict=True)
    )
    for own_loss, own_logits, own_gradients, metrics in run_ranks(
        mesh_of(layout).world_size, _own_loss, layout, subject, three_calls
    ):
        assert own_loss == pytest.approx(loss.item(), rel=1e-5) == metrics["loss"]
        assert (metrics["correct_tokens"], metrics["total_tokens"]) == (correct, 130)
        assert_within({"logits": compare.logp_error(own_logits, [z.detach() for z in logits])})
        assert_within(compare.tensor_errors(own_gradients, gradients))


def _dropout_gradients(layout, base, adapter):
    runs = [
        build(base, adapter, device_mesh=mesh_of(layout), recompute_granularity=g) for g in (None, "full", "selective")
    ]
    return [compare.model_outcome(model, CALLS).gradients for model in runs]


@pytest.mark.parametrize("layout", ["", "tp2+sp x pp2"])
def test_recompute_replays_dropout(layout):
    base = model_folder("llama")
    adapter = adapter_folder(base, lora_dropout=0.3, target_modules=["q_proj", "v_proj", "down_proj", "lm_head"])
    plain, *recomputed = run_ranks(mesh_of(layout).world_size, _dropout_gradients, layout, base, adapter)[0]
    assert min(compare.tensor_errors(plain, expected(base, adapter).gradients).values()) > 0.01
    for gradients in recomputed:
        assert_within(compare.tensor_errors(gradients, plain), 1e-6)


def _initial_weights(layout, base):
    model = build(base, device_mesh=mesh_of(layout), load_weights=False)
    weights = model.get_state_dict()
    model.add_adapter_to_model("default", {"target_modules": "all-linear", "init_lora_weights": False})
    return weights | model.get_state_dict()


def test_random_initial_weights_do_not_depend_on_the_mesh():
    base = model_folder("qwen3")
    (alone,) = run_ranks(1, _initial_weights, "", base)
    assert all(values.any() for values in alone.values())
    assert_within(compare.tensor_errors(run_ranks(8, _initial_weights, "tp2 x pp2 x fsdp2", base)[0], alone), 0)


def _low_precision(layout, subject, exact):
    return [checks.check_low_precision(subject, name, exact, device_mesh=mesh_of(layout)) for name in ("bf16", "fp16")]


@pytest.mark.parametrize(("layout", "kind"), [("tp2+sp x pp2", "lora"), ("fsdp2 x cp2", "full")])
def test_low_precision(layout, kind):
    for check in run_ranks(4, _low_precision, layout, *subject_and_reference("qwen3", kind))[0]:
        assert check.passed, check


def _reduction_order(subject):
    model, events = subject.build(device_mesh=mesh_of("dp2"), ddp_config={"bucket_size": 3000}), []
    train(model, CALLS[:1])  # Megatron learns in its first step how often each gradient arrives
    state = model._slots.get(None).state
    for group in state.gradients._data._ddp.bucket_groups:
        group.start_grad_sync = lambda start=group.start_grad_sync, **options: (
            events.append("reduce"),
            start(**options),
        )
    first_layer = model.model[0].decoder.layers[0]
    first_layer.input_layernorm.weight.register_hook(lambda _: events.append("first layer"))
    model.forward_backward(inputs=fixtures.random_rows([9] * 4, VOCAB, model.device_mesh.data_rank), micro_batch_size=2)
    owned = sum(piece.values.numel() for piece in state.masters)
    return events, owned / sum(tensor.numel() for tensor in model.get_state_dict().values())


def test_data_ranks_share_the_optimizer_state_and_reduce_during_the_last_backward_pass():
    for events, share in run_ranks(2, _reduction_order, subject_and_reference("llama", "full")[0]):
        assert events[:2] == ["first layer", "reduce"] and events.count("first layer") == 2
        assert share == pytest.approx(0.5, abs=0.03)
