"""Rows from files, hubs or memory, and the steps that prepare them for training."""

from twinkle_mcore.dataset.dataset import Dataset, LazyDataset
from twinkle_mcore.dataset.packing import IterablePackingDataset, PackingDataset
from twinkle_mcore.dataset.sources import DatasetMeta
from twinkle_mcore.dataset.stream import IterableDataset

__all__ = ["Dataset", "DatasetMeta", "IterableDataset", "IterablePackingDataset", "LazyDataset", "PackingDataset"]
