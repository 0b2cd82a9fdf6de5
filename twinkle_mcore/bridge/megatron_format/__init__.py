"""Megatron's distributed checkpoint: its files, its keys, and the Hugging Face tensors in it."""
