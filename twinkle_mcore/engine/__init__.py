"""Samples to micro-batches, through Megatron's schedule, to gradients and an optimizer step."""

from twinkle_mcore.runtime.megatron_shim import import_megatron

import_megatron()
