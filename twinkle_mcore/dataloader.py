"""Batches of rows, shared out between the data ranks, in an order that can be resumed exactly."""

from collections.abc import Iterator
from typing import Any, SupportsIndex

import numpy as np
import torch

from twinkle_mcore.runtime.checks import positive_int
from twinkle_mcore.runtime.log import get_logger
from twinkle_mcore.runtime.mesh import DeviceMesh
from twinkle_mcore.runtime.session import default_mesh, default_seed

# Each of these would decide the order, which has to follow from the seed and the epoch alone.
_ORDER_OPTIONS = ("sampler", "batch_sampler", "generator", "in_order")


class Batch(list[Any]):
    """A list of rows."""

    def keys(self) -> list[str]:
        """The rows' field names."""
        return list(dict.fromkeys(name for row in self for name in row))

    def __mul__(self, count: SupportsIndex) -> "Batch":
        """Repeat row by row (a, a, b, b), so that the samples of one prompt form a consecutive group."""
        return Batch(row for row in self for _ in range(count))

    __rmul__ = __mul__

    def __imul__(self, count: SupportsIndex) -> "Batch":
        self[:] = self * count
        return self


class DataLoader:
    """Iterates one epoch at a time. `batch_size` is global, and each data rank gets its contiguous share of a batch."""

    def __init__(
        self,
        dataset: Any,
        *,
        batch_size: int,
        min_batch_size: int | None = None,
        device_mesh: DeviceMesh | None = None,
        shuffle: bool = False,
        seed: int | None = None,
        drop_last: bool = False,
        **torch_loader_kwargs: Any,
    ) -> None:
        self.dataset = dataset() if callable(dataset) else dataset
        if not (hasattr(self.dataset, "__len__") and hasattr(self.dataset, "__getitem__")):
            raise TypeError(f"The dataset needs a length and indexing, which {type(self.dataset).__name__} lacks.")
        for option in _ORDER_OPTIONS:
            if option in torch_loader_kwargs:
                raise TypeError(f"DataLoader does not take {option}: the order comes from shuffle and seed.")
        self._mesh = default_mesh() if device_mesh is None else device_mesh
        ranks = self._mesh.data_world_size
        self.batch_size = positive_int("batch_size", batch_size)
        if batch_size % ranks:
            raise ValueError(f"batch_size={batch_size} is global, so it must be a multiple of the {ranks} data ranks.")
        smallest = ranks if min_batch_size is None else positive_int("min_batch_size", min_batch_size)
        if smallest > batch_size:
            raise ValueError(f"min_batch_size={smallest} is more than batch_size={batch_size}.")
        self.min_batch_size = batch_size if drop_last else smallest
        self.shuffle = shuffle
        self.seed = _non_negative_int("seed", default_seed() if seed is None else seed)
        if dropped := len(self.dataset) - self._epoch_size:
            get_logger().info(f"Each epoch drops its last {dropped} rows, fewer than {self.min_batch_size}.")
        self._consumed = 0
        self._pass_start = 0
        self._shares: list[list[int]] = []
        # torch draws its workers' seeds from this; left to itself it would advance the global generator.
        self._generator = torch.Generator()
        self._loader = torch.utils.data.DataLoader(
            self.dataset,
            batch_sampler=self._shares,
            generator=self._generator,
            **{**torch_loader_kwargs, "collate_fn": torch_loader_kwargs.get("collate_fn") or Batch},
        )

    def __len__(self) -> int:
        """The number of global batches in a whole epoch."""
        return -(-self._epoch_size // self.batch_size)

    @property
    def epoch(self) -> int:
        """The number of finished epochs, which is the index of the one that the next batch belongs to."""
        return self._consumed // self._epoch_size

    def __iter__(self) -> Iterator[Any]:
        """Yield the rest of the current epoch. A pass that was left unfinished starts again where it began."""
        self._consumed = self._pass_start
        size = self._epoch_size
        epoch, offset = divmod(self._consumed, size)
        order = self._order(epoch)[:size]
        batches = [order[start : start + self.batch_size] for start in range(offset, size, self.batch_size)]
        if len(batches[-1]) < self.min_batch_size:  # Only after resuming with another batch size.
            get_logger().info(f"This epoch drops its last {len(batches.pop())} rows, fewer than {self.min_batch_size}.")
        if not batches:
            self._consumed = self._pass_start = (epoch + 1) * size
            return
        self._shares[:] = [batch[self._mesh.get_slice(len(batch))].tolist() for batch in batches]
        worker_seed = np.random.SeedSequence([self.seed, epoch, self._mesh.data_rank]).generate_state(1)[0]
        self._generator.manual_seed(int(worker_seed))
        for number, share in enumerate(self._loader, 1):
            # Counted on handing over, so that what workers have prefetched is not.
            self._consumed += self.batch_size
            if number == len(batches):
                self._consumed = self._pass_start = (epoch + 1) * size
            yield share

    def get_state(self) -> dict[str, int]:
        """The global samples handed out so far, over all epochs."""
        return {"consumed_train_samples": self._consumed}

    def resume_from_checkpoint(self, consumed_train_samples: int) -> None:
        """Go on from where a loader with this state stood."""
        self._consumed = self._pass_start = _non_negative_int("consumed_train_samples", consumed_train_samples)

    def skip_consumed_samples(self, consumed_train_samples: int) -> None:
        """The same as `resume_from_checkpoint`."""
        self.resume_from_checkpoint(consumed_train_samples)

    @property
    def _epoch_size(self) -> int:
        rows = len(self.dataset)
        if rows < self.min_batch_size:
            raise ValueError(f"The dataset has {rows} rows, fewer than the smallest batch of {self.min_batch_size}.")
        left_over = rows % self.batch_size
        return rows - left_over if left_over < self.min_batch_size else rows

    def _order(self, epoch: int) -> np.ndarray:
        rows = len(self.dataset)
        # RandomState, unlike Generator, promises the same stream in every NumPy release.
        state = np.random.RandomState(np.random.SeedSequence([self.seed, epoch]).generate_state(4))
        return state.permutation(rows) if self.shuffle else np.arange(rows)


def _non_negative_int(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 0:
        raise ValueError(f"{name} must be a whole number of at least 0, not {value!r}.")
    return int(value)
