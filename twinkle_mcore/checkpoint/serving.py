"""Whether vLLM can serve an adapter without merging it, as read from the LoRA loader of its version 0.36."""

from typing import NamedTuple

from twinkle_mcore.bridge.lora_config import LoraPlan
from twinkle_mcore.bridge.mappings import Kind

VLLM_VERSION = "0.36"
_MAX_RANKS, _DEFAULT_MAX_RANK = (16, 32, 64, 128, 256, 320, 512), 16
_NO_EMBEDDING_LORA = ("mistral", "gemma3", "gemma3_text", "deepseek_v3")
_TAKES_STACKED_EXPERTS = ("qwen3_5_moe",)
# The modules that vLLM names otherwise than PEFT, by what is in their names.
_MISNAMED = {"mixtral": ".mlp.", "granitemoe": ".router."}


class Serving(NamedTuple):
    obstacles: list[str]  # why the adapter must be merged first
    flags: list[str]  # of `vllm serve`, without which it refuses the adapter or skips a part of it
    stacked_experts: bool  # whether the request that loads it must set `is_3d_lora_weight`

    @classmethod
    def of(cls, plan: LoraPlan, model_type: str) -> "Serving":
        obstacles, flags = [], ["--enable-lora"]
        if plan.saved_whole:
            obstacles.append("it loads no modules_to_save")
        rank = max((target.rank for target in plan.targets.values()), default=0)
        rank = max(rank, plan.config.r, *plan.config.rank_pattern.values())
        if rank > _MAX_RANKS[-1]:
            obstacles.append(f"its highest rank is {_MAX_RANKS[-1]}")
        elif rank > _DEFAULT_MAX_RANK:
            flags.append(f"--max-lora-rank {min(limit for limit in _MAX_RANKS if limit >= rank)}")
        if any(target.kind in (Kind.EMBEDDING, Kind.HEAD) for target in plan.targets.values()):
            flags.append("--enable-lora-embedding-modules")
            if model_type in _NO_EMBEDDING_LORA:
                obstacles.append(f"it has no LoRA on the embedding or the head of {model_type}")
        if model_type in _MISNAMED and (names := [name for name in plan.targets if _MISNAMED[model_type] in name]):
            obstacles.append(f"it does not find {names[0]} under that name")
        experts = [name.rpartition(".")[0] for name, target in plan.targets.items() if target.kind is Kind.EXPERTS]
        if len(experts) != 2 * len(set(experts)):
            obstacles.append("it adapts the experts' gate_up_proj and down_proj only together")
        stacked = bool(experts) and model_type not in _TAKES_STACKED_EXPERTS
        return cls(obstacles, flags + ["--enable-mixed-moe-lora-format"] * stacked, stacked)

    def advice(self) -> str | None:
        """None where `--enable-lora` is all that it takes."""
        if self.obstacles:
            return (
                f"vLLM {VLLM_VERSION} cannot serve this adapter unmerged: {'; '.join(self.obstacles)}. "
                "Merge it first, with `twinkle-mcore merge`."
            )
        if len(self.flags) == 1:
            return None
        request = ", and `is_3d_lora_weight` set where the adapter is loaded" * self.stacked_experts
        return f"To serve this adapter unmerged, vLLM {VLLM_VERSION} needs `{' '.join(self.flags)}`{request}."
