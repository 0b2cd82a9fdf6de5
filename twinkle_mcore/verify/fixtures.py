"""Small random models, adapters and samples, made awkward so that mistakes show."""

import copy
import math
import random
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, PreTrainedConfig

from twinkle_mcore.bridge.families import FAMILIES
from twinkle_mcore.data_format import IGNORE_INDEX
from twinkle_mcore.runtime.mesh import DeviceMesh
from twinkle_mcore.runtime.seeds import seeded_generator

PRIME_VOCABULARY = 211
type Row = dict[str, list[int]]


def shrunken(config: PreTrainedConfig, head_dim: int, mesh: DeviceMesh) -> PreTrainedConfig:
    """Keeps the heads, experts, biases, norms and RoPE. The rest is the least that the mesh can cut."""
    small = copy.deepcopy(config)
    layers, heads = mesh.pp_world_size * mesh.vpp_size + 1, config.num_attention_heads
    small.head_dim, small.num_hidden_layers = head_dim, layers
    small.hidden_size = math.lcm(heads, 64)
    if config.model_type == "gpt_neox":  # its heads' width always follows from the hidden size
        small.head_dim, small.hidden_size = 32, 32 * heads
    cut = math.lcm(mesh.tp_world_size, mesh.etp_world_size)
    narrowed = {"intermediate_size": 48 * cut, "moe_intermediate_size": 16 * cut, "first_k_dense_replace": 1}
    narrowed |= {"shared_expert_intermediate_size": 24 * cut, "q_lora_rank": 24, "kv_lora_rank": 16}
    for name, size in narrowed.items():
        if getattr(config, name, None):
            setattr(small, name, size)
    small.vocab_size, small.bos_token_id, small.eos_token_id = PRIME_VOCABULARY, 1, 2
    small.pad_token_id = None if config.pad_token_id is None else 0
    if layer_types := getattr(config, "layer_types", None):
        kinds = list(dict.fromkeys(layer_types))
        small.layer_types = [kinds[layer % len(kinds)] for layer in range(layers)]
    if getattr(config, "sliding_window", None):
        small.sliding_window = 9
    return small


def _randomize(parameters: dict[str, torch.Tensor], seed: int, gain: float) -> None:
    """Nothing is left at zero or one: a zero B or bias hides most faults."""
    for name, parameter in parameters.items():
        noise = torch.randn(parameter.shape, generator=seeded_generator(seed, name))
        values = noise * gain / math.sqrt(parameter.shape[-1]) if parameter.ndim > 1 else 0.2 * noise + ("norm" in name)
        if name.endswith("A_log"):
            values = 1.5 * noise - 3  # some gated delta heads then remember a whole sample
        parameter.detach().copy_(values)


def _auto_class(config: PreTrainedConfig) -> Any:
    return getattr(transformers, FAMILIES[config.model_type].auto_class)


def load_model(model: Path | str, dtype: torch.dtype) -> Any:
    """With transformers' plainest experts, which take any width. At real sizes their backward pass takes minutes."""
    config = AutoConfig.from_pretrained(model)
    text = config.get_text_config()
    is_large = text.hidden_size >= 1024 and FAMILIES[config.model_type].layer_options(text).experts is not None
    return _auto_class(config).from_pretrained(
        model, dtype=dtype, experts_implementation="grouped_mm" if is_large else "eager"
    )


def write_random_model(config: PreTrainedConfig, folder: Path, seed: int = 0, **save_options: Any) -> Path:
    model = _auto_class(config).from_config(config, dtype=torch.float32)
    stored_buffers = {name: values for name, values in model.named_buffers() if name in model.state_dict()}
    _randomize(dict(model.named_parameters()) | stored_buffers, seed, gain=1.0)
    model.save_pretrained(folder, **save_options)
    return folder


def write_random_adapter(model: Path | str, config: LoraConfig, folder: Path, seed: int = 0, gain: float = 0.3) -> Path:
    adapted = get_peft_model(load_model(model, torch.float32), copy.deepcopy(config))
    _randomize({name: value for name, value in adapted.named_parameters() if value.requires_grad}, seed, gain)
    adapted.save_pretrained(str(folder))
    return folder


def random_rows(label_counts: list[int], vocab_size: int, seed: int = 0) -> list[Row]:
    """A prompt of 1 to 12 tokens, then that many labels. Every row has the tokens 0 and 2, the usual padding."""
    generator, rows = random.Random(seed), []
    for count in label_counts:
        prompt = generator.randint(1, 12)
        ids = [generator.randrange(vocab_size) for _ in range(prompt + count + 1)]
        ids[generator.randrange(prompt)], ids[generator.randrange(len(ids))] = 0, 2
        rows.append({"input_ids": ids, "labels": [IGNORE_INDEX] * prompt + ids[prompt + 1 :] + [IGNORE_INDEX]})
    return rows


def branching_rows(vocab_size: int, seed: int = 0) -> list[Row]:
    """Two prefix trees, one of three levels with a twin and a row that ends inside it. Shared tokens have labels."""
    generator = random.Random(seed)
    trunk, turn, other, *ends = ([generator.randrange(vocab_size) for _ in range(n)] for n in (35, 20, 40, 2, 9, 6))
    sequences = [trunk + turn + ends[0], other + ends[1], trunk + ends[1], trunk + turn + ends[2], trunk[:33]]
    sequences += [other + ends[2], trunk + turn + ends[0], other[:5] + ends[0]]
    return [
        {"input_ids": ids[:-1], "labels": [IGNORE_INDEX] * (len(ids) // 3) + ids[len(ids) // 3 + 1 :]}
        for ids in sequences
    ]


def uneven_calls(vocab_size: int, seed: int = 0) -> list[list[Row]]:
    """Two calls of unequal size. The long rows come first, so one data rank is passed most of the work."""
    return [random_rows([50, 20, 33, 3, 1, 0, 2], vocab_size, seed), random_rows([0, 7], vocab_size, seed + 1)]
