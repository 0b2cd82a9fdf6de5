"""What goes into Megatron's ModuleSpecs: its own layers, run on packed tokens with fused ops."""

from twinkle_mcore.runtime.megatron_shim import import_megatron

import_megatron()
