"""Convert checkpoints between Hugging Face and Megatron, merge adapters, and publish the results."""

from twinkle_mcore.checkpoint.upload import push
from twinkle_mcore.convert.conversion import convert
from twinkle_mcore.convert.merged_model import merge

__all__ = ["convert", "merge", "push"]
