"""Samplers: the built-in one on the trainer's own layers, and vLLM."""

from twinkle_mcore.sampler.base import Sampler
from twinkle_mcore.sampler.job import Job
from twinkle_mcore.sampler.samplers import TorchSampler, vLLMSampler

__all__ = ["Job", "Sampler", "TorchSampler", "vLLMSampler"]
