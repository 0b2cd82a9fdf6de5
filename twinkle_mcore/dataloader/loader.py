"""`DataLoader`, over a dataset with indexing or over a stream."""

from collections.abc import Iterable, Iterator
from itertools import batched, chain, islice, pairwise
from typing import Any

import numpy as np
import torch

from twinkle_mcore.dataloader.batch import collate
from twinkle_mcore.dataloader.streaming import read_ahead, shuffled
from twinkle_mcore.runtime.checks import positive_int
from twinkle_mcore.runtime.log import get_logger
from twinkle_mcore.runtime.mesh import DeviceMesh
from twinkle_mcore.runtime.session import default_mesh, default_seed, ray_driver

# Each of these would decide the order, which has to follow from the seed and the epoch alone.
_ORDER_OPTIONS = ("sampler", "batch_sampler", "generator", "in_order")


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
        prefetch: int | None = None,
        shuffle_buffer: int = 1000,
        **torch_loader_kwargs: Any,
    ) -> None:
        self.dataset = dataset() if callable(dataset) else dataset
        is_indexed = hasattr(self.dataset, "__len__") and hasattr(self.dataset, "__getitem__")
        self._is_stream = not is_indexed or isinstance(self.dataset, torch.utils.data.IterableDataset)
        if self._is_stream and (not isinstance(self.dataset, Iterable) or isinstance(self.dataset, Iterator)):
            kind = type(self.dataset).__name__
            raise TypeError(
                f"The dataset needs a length and indexing, or to be iterable many times; {kind} is neither."
            )
        self._collate = torch_loader_kwargs.pop("collate_fn", None) or collate
        if self._is_stream and (given := [name for name, value in torch_loader_kwargs.items() if value]):
            raise TypeError(f"DataLoader does not take {given[0]} with a stream, which it reads ahead by `prefetch`.")
        for option in _ORDER_OPTIONS:
            if option in torch_loader_kwargs:
                raise TypeError(f"DataLoader does not take {option}: the order comes from shuffle and seed.")
        mesh = default_mesh() if device_mesh is None else device_mesh
        self._mesh, ranks = DeviceMesh() if ray_driver() else mesh, mesh.data_world_size  # a driver gets whole batches
        self.batch_size = positive_int("batch_size", batch_size)
        if batch_size % ranks:
            raise ValueError(f"batch_size={batch_size} is global, so it must be a multiple of the {ranks} data ranks.")
        smallest = ranks if min_batch_size is None else positive_int("min_batch_size", min_batch_size)
        if smallest > batch_size:
            raise ValueError(f"min_batch_size={smallest} is more than batch_size={batch_size}.")
        self.min_batch_size = batch_size if drop_last else smallest
        self.shuffle = shuffle
        self.seed = _non_negative_int("seed", default_seed() if seed is None else seed)
        self._prefetch = _non_negative_int("prefetch", 2 * self._is_stream if prefetch is None else prefetch)
        self._shuffle_buffer = positive_int("shuffle_buffer", shuffle_buffer)
        self._consumed = 0
        self._pass_start = 0
        self._stream_rows: int | None = None  # known once a pass has ended
        self._resumed_rows: Iterator[Any] | None = None
        if self._is_stream:
            return
        self._log_dropped(len(self.dataset))
        self._shares: list[list[int]] = []
        # torch draws its workers' seeds from this; left to itself it would advance the global generator.
        self._generator = torch.Generator()
        self._loader = torch.utils.data.DataLoader(
            self.dataset,
            batch_sampler=self._shares,
            generator=self._generator,
            collate_fn=self._collate,
            **torch_loader_kwargs,
        )

    def __len__(self) -> int:
        """The number of global batches in a whole epoch."""
        if self._is_stream:
            raise TypeError("A loader over a stream has no length: give the number of steps yourself.")
        return -(-self._usable(len(self.dataset)) // self.batch_size)

    @property
    def epoch(self) -> int:
        """The number of finished epochs, which is the index of the one that the next batch belongs to."""
        return self._position(self._consumed)[0]

    def __iter__(self) -> Iterator[Any]:
        """Yield the rest of the current epoch. A pass that was left unfinished starts again where it began."""
        self._consumed = self._pass_start
        epoch, offset = self._position(self._consumed)
        shares = self._streamed(epoch, offset) if self._is_stream else self._indexed(epoch, offset)
        for share, is_last in read_ahead(shares, self._prefetch):
            # Counted on handing over, so that what has been read ahead is not.
            self._consumed += self.batch_size
            if is_last:
                self._end_epoch(epoch)
            yield share
        if self._position(self._consumed) == (epoch, offset):  # Too few rows were left for a batch.
            self._end_epoch(epoch)

    def get_state(self) -> dict[str, int]:
        """The global samples handed out so far, over all epochs."""
        return {"consumed_train_samples": self._consumed}

    def resume_from_checkpoint(self, consumed_train_samples: int) -> None:
        """Go on from where a loader with this state stood."""
        self._consumed = self._pass_start = _non_negative_int("consumed_train_samples", consumed_train_samples)
        self._resumed_rows = None
        if self._is_stream and self._stream_rows is None and self._consumed:
            # Only reading it shows whether the first epoch is over. If it is not, the same pass goes on.
            rows = self._stream(0)
            skipped = sum(1 for _ in islice(rows, self._consumed))
            following = list(islice(rows, self.min_batch_size))
            if len(following) == self.min_batch_size:
                self._resumed_rows = chain(following, rows)
            else:
                self._stream_rows = skipped + len(following)

    def skip_consumed_samples(self, consumed_train_samples: int) -> None:
        """The same as `resume_from_checkpoint`."""
        self.resume_from_checkpoint(consumed_train_samples)

    def _indexed(self, epoch: int, offset: int) -> Iterator[tuple[Any, bool]]:
        """This rank's share of each batch, and whether the batch is the epoch's last."""
        rows = len(self.dataset)
        order = (self._random(epoch).permutation(rows) if self.shuffle else np.arange(rows))[: self._usable(rows)]
        batches = [order[start : start + self.batch_size] for start in range(offset, len(order), self.batch_size)]
        if len(batches[-1]) < self.min_batch_size:  # Only after resuming with another batch size.
            get_logger().info(f"This epoch drops its last {len(batches.pop())} rows, fewer than {self.min_batch_size}.")
        self._shares[:] = [batch[self._mesh.get_slice(len(batch))].tolist() for batch in batches]
        worker_seed = np.random.SeedSequence([self.seed, epoch, self._mesh.data_rank]).generate_state(1)[0]
        self._generator.manual_seed(int(worker_seed))
        return ((share, number == len(batches)) for number, share in enumerate(self._loader, 1))

    def _streamed(self, epoch: int, offset: int) -> Iterator[tuple[Any, bool]]:
        """As `_indexed`. Every rank reads the whole stream, so all agree on where it ends."""
        rows, self._resumed_rows = self._resumed_rows or islice(self._stream(epoch), offset, None), None

        def batches() -> Iterator[tuple[Any, ...]]:
            count = offset
            for batch in batched(rows, self.batch_size):
                count += len(batch)
                if len(batch) >= self.min_batch_size:
                    yield batch
            self._log_dropped(count)
            if self._stream_rows not in (None, count):
                raise ValueError(f"The stream gave {self._stream_rows} rows in one epoch and {count} in another.")
            self._stream_rows = count

        for batch, following in pairwise(chain(batches(), [()])):
            yield self._collate(list(batch[self._mesh.get_slice(len(batch))])), not following

    def _stream(self, epoch: int) -> Iterator[Any]:
        rows = iter(self.dataset)
        return shuffled(rows, self._shuffle_buffer, self._random(epoch)) if self.shuffle else rows

    def _epoch_size(self) -> int | None:
        rows = self._stream_rows if self._is_stream else len(self.dataset)
        return None if rows is None else self._usable(rows)

    def _position(self, consumed: int) -> tuple[int, int]:
        """The epoch, and the rows of it that are used up."""
        size = self._epoch_size()
        return (0, consumed) if size is None else divmod(consumed, size)

    def _end_epoch(self, epoch: int) -> None:
        self._consumed = self._pass_start = (epoch + 1) * (self._epoch_size() or 0)

    def _usable(self, rows: int) -> int:
        if rows < self.min_batch_size:
            raise ValueError(f"The dataset has {rows} rows, fewer than the smallest batch of {self.min_batch_size}.")
        left_over = rows % self.batch_size
        return rows - left_over if left_over < self.min_batch_size else rows

    def _log_dropped(self, rows: int) -> None:
        if dropped := rows - self._usable(rows):
            get_logger().info(f"Each epoch drops its last {dropped} rows, fewer than {self.min_batch_size}.")

    def _random(self, epoch: int) -> np.random.RandomState:
        # RandomState, unlike Generator, promises the same stream in every NumPy release.
        return np.random.RandomState(np.random.SeedSequence([self.seed, epoch]).generate_state(4))


def _non_negative_int(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 0:
        raise ValueError(f"{name} must be a whole number of at least 0, not {value!r}.")
    return int(value)
