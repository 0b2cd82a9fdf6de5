"""The supported model families, by `model_type`."""

from twinkle_mcore.bridge.families.llama import LLAMA
from twinkle_mcore.bridge.families.qwen2 import QWEN2
from twinkle_mcore.bridge.families.qwen3 import QWEN3

FAMILIES = {family.model_type: family for family in (LLAMA, QWEN2, QWEN3)}
