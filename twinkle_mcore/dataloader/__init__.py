"""Batches of rows, shared out between the data ranks, in an order that can be resumed exactly."""

from twinkle_mcore.dataloader.batch import Batch
from twinkle_mcore.dataloader.loader import DataLoader

__all__ = ["Batch", "DataLoader"]
