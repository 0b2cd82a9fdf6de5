"""Assigns samples to micro-batches and ranks by length. Does not import torch."""

from twinkle_kernels._binning import balance_bins, pack_bins

__all__ = ["balance_bins", "pack_bins"]
