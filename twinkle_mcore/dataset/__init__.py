"""Rows from files, hubs or memory, and the steps that prepare them for training."""

from twinkle_mcore.dataset.dataset import Dataset
from twinkle_mcore.dataset.sources import DatasetMeta

__all__ = ["Dataset", "DatasetMeta"]
