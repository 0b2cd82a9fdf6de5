"""Hugging Face to Megatron and back: configs, tensor names and how tensors are cut between ranks."""

from twinkle_mcore.runtime.megatron_shim import import_megatron

import_megatron()
