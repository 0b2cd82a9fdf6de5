"""The model facade. Its three names are one backend."""

from twinkle_mcore.model.megatron import MegatronModel, TransformersModel, TwinkleModel

__all__ = ["MegatronModel", "TransformersModel", "TwinkleModel"]
