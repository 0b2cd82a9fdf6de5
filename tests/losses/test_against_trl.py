"""Values and gradients beside those of TRL's own trainers, which get stand-ins for their model and accelerator."""

from collections import defaultdict
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from trl import DPOTrainer, GRPOTrainer
from trl.experimental.cpo import CPOTrainer
from trl.experimental.gkd import GKDTrainer
from trl.experimental.orpo import ORPOTrainer

from tests.losses.helpers import mean_of, noise, padded_inputs, pairs_of
from twinkle_mcore.loss import LOSSES

pytestmark = pytest.mark.filterwarnings("ignore")
VOCAB = 13
INPUTS = padded_inputs(pairs_of([(9, 4), (1, 7), (5, 5)], VOCAB))
LABELS = INPUTS["labels"]
MASK = LABELS != -100
LOGITS = noise(*LABELS.shape, VOCAB, seed=0).requires_grad_()
ADVANTAGES = torch.tensor([1.0, -0.7, 0.3, -2.0, 0.0, 1.4])
CHOSEN_FIRST = [0, 2, 4, 1, 3, 5]


def outputs_of(logits=LOGITS):
    every = logits.log_softmax(2)
    logps = every.gather(2, LABELS.clamp(min=0)[..., None])[..., 0] * MASK
    return {"logits": logits, "logps": logps, "entropies": -(every.exp() * every).sum(2)}


OLD, REFERENCE, SAMPLER = (outputs_of()["logps"].detach() + 0.4 * noise(*MASK.shape, seed=n) * MASK for n in (1, 2, 3))


def stand_in(**attributes):
    def same(value, **_):
        return value

    accelerator = SimpleNamespace(gather=same, gather_for_metrics=same, reduce=same, device="cpu", num_processes=1)
    accelerator.sync_gradients = False
    common = {"accelerator": accelerator, "model": Mock(training=False), "aux_loss_enabled": False}
    return SimpleNamespace(_metrics={"eval": defaultdict(list)}, **common | attributes)


def assert_agrees(name, options, theirs, **keywords):
    ours = mean_of(LOSSES[name](**options)(INPUTS, outputs_of(), **keywords))
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-6)
    gradients = [torch.autograd.grad(value, LOGITS)[0] for value in (ours, theirs)]
    assert gradients[1].abs().max() > 1e-4
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("old", [OLD, None], ids=["old", "on-policy"])
@pytest.mark.parametrize(
    ("name", "options", "theirs"),
    [
        ("GRPOLoss", {}, {}),
        ("GRPOLoss", {"epsilon": 0.1, "epsilon_high": 0.3, "beta": 0.2}, {"epsilon_low": 0.1, "epsilon_high": 0.3}),
        ("GRPOLoss", {"importance_cap": 1.2, "beta": 0.2}, {"use_vllm": True}),
        ("GSPOLoss", {"epsilon": 0.1}, {"importance_sampling_level": "sequence", "epsilon_low": 0.1}),
        ("BNPOLoss", {"entropy_coef": 0.3}, {"loss_type": "bnpo", "_entropy_bonus_enabled": True}),
        ("PPOLoss", {"beta": 0.1}, {"loss_type": "dapo"}),
        ("PPOLoss", {"loss_agg_mode": "seq-mean-token-mean"}, {}),
        ("DRGRPOLoss", {"max_completion_length": 12}, {"loss_type": "dr_grpo"}),
        ("CISPOLoss", {"epsilon_high": 0.3}, {"loss_type": "cispo", "epsilon_high": 1.3}),
        ("SAPOLoss", {"tau_pos": 0.8, "tau_neg": 1.7}, {"loss_type": "sapo"}),
    ],
)
def test_policy_losses(name, options, theirs, old):
    outputs, epsilon = outputs_of(), options.get("epsilon", 0.2)
    settings = {
        **{"loss_type": "grpo", "importance_sampling_level": "token", "epsilon_low": epsilon, "epsilon_high": epsilon},
        **{"beta": options.get("beta", 0.0), "max_completion_length": 12, "top_entropy_quantile": 1.0},
        **{"_entropy_bonus_enabled": False, "entropy_coef": 0.3, "use_adaptive_entropy": False},
        **{"use_vllm": False, "vllm_importance_sampling_correction": True, "off_policy_mask_threshold": None},
        **{"vllm_importance_sampling_mode": "token_truncate"},
        **{"vllm_importance_sampling_clip_min": None, "vllm_importance_sampling_clip_max": 1.2},
        "args": Mock(use_bias_correction_kl=False, delta=None, sapo_temperature_pos=0.8, sapo_temperature_neg=1.7),
        "_get_per_token_logps_and_entropies": lambda *_, **__: (outputs["logps"], outputs["entropies"], None),
    }
    batch = {"prompt_ids": LABELS[:, :0], "prompt_mask": MASK[:, :0].long(), "completion_ids": LABELS}
    batch |= {"completion_mask": MASK.long(), "advantages": ADVANTAGES, "num_items_in_batch": MASK.sum()}
    batch |= {"old_per_token_logps": old, "ref_per_token_logps": REFERENCE, "sampling_per_token_logps": SAMPLER}
    wanted = GRPOTrainer._compute_loss(stand_in(**settings | theirs), None, batch)
    keywords = {"advantages": ADVANTAGES, "old_logps": old, "ref_logps": REFERENCE, "sampler_logps": SAMPLER}
    assert_agrees(name, options, wanted, **keywords)


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, {"sigmoid": 1}),
        ({"loss_type": "hinge"}, {"hinge": 1}),
        ({"loss_type": "ipo"}, {"ipo": 1}),
        ({"loss_type": "kto_pair"}, {"apo_zero": 1}),
        ({"sft_weight": 0.4}, {"sigmoid": 1, "sft": 0.4}),
    ],
)
def test_dpo(options, weights):
    logps, reference = outputs_of()["logps"][CHOSEN_FIRST], REFERENCE.sum(1)
    scores = SimpleNamespace(log_probs=logps, entropy=logps, mean_logits=logps, is_top1=MASK)
    mask = F.pad(MASK[CHOSEN_FIRST].long(), (1, 0))
    batch = {"input_ids": mask, "completion_mask": mask}
    sides = {"ref_chosen_logps": reference[0::2], "ref_rejected_logps": reference[1::2]}
    trainer = stand_in(beta=0.7, loss_types=list(weights), loss_weights=list(weights.values()), ld_alpha=None)
    vars(trainer).update(precompute_ref_logps=True, f_divergence_type="reverse_kl", use_weighting=False)
    trainer._total_train_tokens = 0
    wanted = DPOTrainer._compute_loss(trainer, lambda **_: scores, batch | sides, False)
    assert_agrees("DPOLoss", {"beta": 0.7, **options}, wanted, **sides)


def sides_and_nll(average):
    logps = outputs_of()["logps"].sum(1) / (MASK.sum(1) if average else 1)
    return logps[0::2], logps[1::2], F.cross_entropy(LOGITS[0::2].flatten(0, 1), LABELS[0::2].flatten())


@pytest.mark.parametrize(
    ("name", "options", "nll_weight"),
    [
        ("SimPOLoss", {"gamma": 0.3}, 0),
        ("CPOLoss", {"bc_coef": 0.6}, 0.6),
        ("DPOLoss", {"reference_free": True, "label_smoothing": 0.2}, 0),
    ],
)
def test_losses_without_a_reference(name, options, nll_weight):
    chosen, rejected, nll = sides_and_nll(average=name == "SimPOLoss")
    trainer = stand_in(alpha=0.0, beta=0.7, simpo_gamma=0.3, label_smoothing=options.get("label_smoothing", 0.0))
    trainer.loss_type = "simpo" if name == "SimPOLoss" else "sigmoid"
    wanted = CPOTrainer.cpo_loss(trainer, chosen, rejected)[0].mean() + nll_weight * nll
    assert_agrees(name, {"beta": 0.7, **options}, wanted)


def test_orpo():
    chosen, rejected, nll = sides_and_nll(average=True)
    wanted = nll - ORPOTrainer.odds_ratio_loss(stand_in(beta=0.3), chosen, rejected)[0].mean()
    assert_agrees("ORPOLoss", {"lambda_orpo": 0.3}, wanted)


@pytest.mark.parametrize("beta", [0, 0.3, 1])
def test_gkd(beta):
    teacher, options = 2 * noise(*LOGITS.shape, seed=4), {"beta": beta, "temperature": 1.7}
    wanted = GKDTrainer.generalized_jsd_loss(LOGITS, teacher, LABELS, **options)
    assert_agrees("GKDLoss", {"chunk_size": 7, **options}, wanted, teacher_logits=teacher)

    best, indices = teacher.log_softmax(2).topk(4)
    top_tokens = {"teacher_topk_logprobs": best, "teacher_topk_indices": indices}
    for keywords in ({"teacher_logits": teacher, "topk": 4}, top_tokens):
        wanted = GKDTrainer.generalized_jsd_loss(LOGITS.gather(2, indices), best, LABELS, **options)
        assert_agrees("GKDLoss", options, wanted, **keywords)
