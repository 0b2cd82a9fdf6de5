"""Narrow random models, and one LoRA training step on them: ours, and that of transformers and PEFT."""

import tempfile
from collections.abc import Callable
from itertools import batched
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig

from twinkle_mcore.model import MegatronModel

type Rows = list[dict[str, list[int]]]
type Step = Callable[[Rows, int], None]  # takes the samples, and how many make a micro-batch

_SIZES = {"vocab_size": 1024, "hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 28}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 32768}
_DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
MODELS: dict[str, dict[str, int]] = {
    "qwen3": {},
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 48},
    "qwen3_5_text": _DELTA | {"linear_key_head_dim": 16, "linear_value_head_dim": 16},
}


def config_of(family: str, **changes: int) -> PreTrainedConfig:
    return AutoConfig.for_model(family, **_SIZES | MODELS[family] | changes)


def samples(count: int, length: int) -> Rows:
    """Of one length, so that the peer pads nothing; with no shared prompt; and with every token labelled."""
    ids = torch.randint(_SIZES["vocab_size"], (count, length + 1), generator=torch.Generator().manual_seed(0)).tolist()
    return [{"input_ids": row[:-1], "labels": row[1:]} for row in ids]


def _lora() -> LoraConfig:
    return LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")


def ours(config: PreTrainedConfig) -> Step:
    with tempfile.TemporaryDirectory() as folder:
        model = MegatronModel(
            folder, config=config, load_weights=False, mixed_precision="bf16", recompute_granularity=None
        )
    model.add_adapter_to_model("default", _lora())
    model.set_optimizer("AdamW", lr=1e-4)

    def step(rows: Rows, micro_batch: int) -> None:
        model.forward_backward(inputs=rows, micro_batch_size=micro_batch)
        model.clip_grad_and_step()

    return step


def peer(config: PreTrainedConfig) -> Step:
    """With bf16 adapters, grouped experts, no attention mask and fused AdamW."""
    base = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model: Any = get_peft_model(base, _lora(), autocast_adapter_dtype=False).train()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=1e-4, fused=True)
    if dist.is_initialized() and dist.get_world_size() > 1:
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        model.broadcast_buffers = model.forward_sync_buffers = False  # its name in old and new versions

    def step(rows: Rows, micro_batch: int) -> None:
        losses = []
        for index, batch in enumerate(batched(rows, micro_batch), 1):
            model.require_backward_grad_sync = index * micro_batch >= len(rows)
            ids, labels = (torch.tensor([row[name] for row in batch]) for name in ("input_ids", "labels"))
            logits = model(input_ids=ids, use_cache=False).logits
            loss = F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten()) * (len(batch) / len(rows))
            loss.backward()
            losses.append(loss.detach())
        torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        torch.stack(losses).sum().item()

    return step


TRAINERS: dict[str, Callable[[PreTrainedConfig], Step]] = {"twinkle-mcore": ours, "transformers + PEFT": peer}
