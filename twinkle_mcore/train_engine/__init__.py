"""Training in one call."""

from twinkle_mcore.train_engine.sft import hf_sft

__all__ = ["hf_sft"]
