"""Awkward little models: a prime vocabulary, grouped heads, head_dim unlike hidden/heads, odd layer counts."""

import copy
import functools
import tempfile
from pathlib import Path

import torch
from peft import LoraConfig
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE
from transformers import AutoConfig, PreTrainedTokenizerFast
from transformers.utils import logging

from twinkle_mcore.bridge.architecture import read_config
from twinkle_mcore.dataloader import Batch
from twinkle_mcore.model import MegatronModel
from twinkle_mcore.verify import checks, compare, fixtures, oracle

logging.disable_progress_bar()

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB = fixtures.PRIME_VOCABULARY
CALLS = fixtures.uneven_calls(VOCAB)
ROWS = [row for call in CALLS for row in call]


_SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 40,
    "intermediate_size": 56,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "max_position_embeddings": 128,
}
_EXPERTS = {"num_experts_per_tok": 2, "num_local_experts": 6}
_MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.7,
    "logits_scaling": 1.5,
}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 32}
_GEMMA = {
    "sliding_window": 7,
    "sliding_window_pattern": 2,
    "query_pre_attn_scalar": 20,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
_TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}
# With narrower heads, the norm after the delta rule magnifies fp32 rounding up to the tolerance, in the oracle too.
_DELTA = {
    **{"linear_num_key_heads": 4, "linear_num_value_heads": 8, "linear_key_head_dim": 36, "linear_value_head_dim": 20},
    **{"full_attention_interval": 2, "head_dim": 16, "rms_norm_eps": 1e-4},
}
_DELTA_MOE = _DELTA | {"num_experts": 6, "num_experts_per_tok": 3, "intermediate_size": None}
_DELTA_MOE |= {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 24}
_QWEN_TOWER = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 40}
_QWEN_TOWER |= {"patch_size": 2, "num_position_embeddings": 4}
# What each family changes in `_SIZES`; None leaves a setting out.
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "pad_token_id": 0},
    "qwen2": {"tie_word_embeddings": True, "use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
    "qwen3": {"tie_word_embeddings": True, "pad_token_id": 2},
    "qwen3_moe": {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 24, "mlp_only_layers": [2]},
    "qwen3_5": _DELTA | {"tie_word_embeddings": True},
    "qwen3_5_text": _DELTA | {"attention_bias": True, "tie_word_embeddings": True, "pad_token_id": 0},
    "qwen3_5_moe": _DELTA_MOE,
    "qwen3_5_moe_text": _DELTA_MOE,
    "mistral": {"sliding_window": 7},
    "mixtral": {**_EXPERTS, "sliding_window": 9},
    "gpt_neox": {"hidden_size": 128, "head_dim": None, "num_key_value_heads": None, "pad_token_id": 0},
    "granite": {**_MULTIPLIERS, "attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "granitemoe": {**_MULTIPLIERS, **_EXPERTS, "tie_word_embeddings": True, "pad_token_id": 0},
    "gemma3_text": {**_GEMMA, "final_logit_softcapping": 2.0},
    "gemma3": _GEMMA,
    "deepseek_v3": {
        **{"num_key_value_heads": 8, "head_dim": None, "attention_bias": True, "first_k_dense_replace": 1},
        **{"q_lora_rank": 20, "kv_lora_rank": 16, "qk_nope_head_dim": 10, "qk_rope_head_dim": 8, "v_head_dim": 12},
        **{"n_routed_experts": 12, "num_experts_per_tok": 3, "n_group": 3, "topk_group": 2},
        **{"moe_intermediate_size": 16, "n_shared_experts": 2},
        "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
    },
}
# Multimodal families, and what their configs have beside the language model's.
_WRAPPERS = {
    "gemma3": {"vision_config": _TOWER, "mm_tokens_per_image": 4},
    "qwen3_5": {"vision_config": _QWEN_TOWER, "tie_word_embeddings": True},
    "qwen3_5_moe": {"vision_config": _QWEN_TOWER},
}
_scratch = tempfile.TemporaryDirectory()


def config_of(family, **changes):
    own = {name: value for name, value in (_SIZES | FAMILIES[family]).items() if value is not None}
    settings = copy.deepcopy(own | changes)
    if family in _WRAPPERS:
        return AutoConfig.for_model(family, text_config=settings, **copy.deepcopy(_WRAPPERS[family]))
    return AutoConfig.for_model(family, **settings)


def _new_folder():
    return Path(tempfile.mkdtemp(dir=_scratch.name))


@functools.cache
def model_folder(family, **changes):
    """Seeded, so every process writes the same weights."""
    return fixtures.write_random_model(config_of(family, **changes), _new_folder())


def adapter_folder(model, seed=0, **settings):
    config = LoraConfig(**{"r": 3, "lora_alpha": 5, "target_modules": "all-linear"} | settings)
    return fixtures.write_random_adapter(model, config, _new_folder(), seed)


def everywhere(model):
    """Settings for LoRA on every linear layer and expert, which PEFT's 'all-linear' alone is not for every family."""
    family = read_config(model).model_type
    settings = {"exclude_modules": r".*(vision_tower|visual).*"} if family in _WRAPPERS else {}
    if family.startswith(("granitemoe", "qwen3_5_moe")):
        router = "router" if family == "granitemoe" else "mlp.gate"
        settings["target_parameters"] = [f"{router}.weight", "experts.gate_up_proj", "experts.down_proj"]
    return settings


def build(model, adapter=None, **options):
    built = MegatronModel(model, **{"mixed_precision": "no"} | options)
    if adapter is not None:
        built.add_adapter_to_model("default", adapter)
    return built


def expected(model, adapter=None, rows=ROWS, **options):
    return oracle.reference_outcome(oracle.load_reference(model, adapter), rows, **options)


def assert_within(errors, tolerance=compare.FP32_TOLERANCE):
    assert max(errors.values()) <= tolerance, compare.worst(errors)


def assert_matches_oracle(model, adapter=None, calls=CALLS, **options):
    actual = compare.model_outcome(build(model, adapter, **options), calls)
    assert_within(compare.outcome_errors(actual, expected(model, adapter, [row for call in calls for row in call])))


def assert_same_tensors(actual, wanted):
    assert actual.keys() == wanted.keys()
    assert not [name for name in wanted if not actual[name].equal(wanted[name])]


def train(model, calls, **options):
    losses = []
    for rows in calls:
        own = rows if isinstance(rows, Batch) else compare.own_share(model, rows)  # a loader has shared it out
        losses.append(model.forward_backward(inputs=own, **options)["loss"])
        model.clip_grad_and_step(**options)
    return losses


@functools.cache
def chat_model_folder(family="qwen3"):
    """A tiny model with a byte-level tokenizer and a chat template."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(BPE({character: index for index, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>")
    wrapped.chat_template = (
        "{% for message in messages %}{{ message.role }}: {{ message.content }}<end>{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    folder = model_folder(family, vocab_size=257, pad_token_id=None)
    wrapped.save_pretrained(folder)
    return folder


def reference_weights(base, adapter, steps):
    """The weights after clipped AdamW steps, and the log-probs of `ROWS` under them."""
    reference = oracle.load_reference(base, adapter)
    tensors = oracle.trained_tensors(reference)
    matrices = [tensor for tensor in tensors.values() if tensor.ndim > 1]
    vectors = [tensor for tensor in tensors.values() if tensor.ndim == 1]
    optimizer = torch.optim.AdamW([{"params": matrices}, {"params": vectors, "weight_decay": 0}], **checks.ADAM)
    for rows in steps:
        oracle.reference_outcome(reference, rows)
        torch.nn.utils.clip_grad_norm_(tensors.values(), 1.0)
        optimizer.step()
    return {name: tensor.detach() for name, tensor in tensors.items()}, [
        oracle.row_logps(reference, r).detach() for r in ROWS
    ]
