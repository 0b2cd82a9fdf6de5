"""Count the launches, host reads, collectives and tensor bytes of the code that runs inside a `with`."""

import contextlib
import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.counts.dry_run import gpu_paths

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_FREE = {"_unsafe_view", "lift_fresh", "scalar_tensor", "set_", "resize_", "squeeze_", "unsqueeze_", "t_", "detach_"}
_READS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "bincount", "_unique2", "unique_consecutive"}
# What one CUDA launch takes: tensors of a multi-tensor op, by how many lists it has; and the inputs of a cat.
_TENSORS_PER_LAUNCH = (110, 64, 48, 36, 30)
_CAT_INPUTS_PER_LAUNCH = 64
# Too slow at a large vocabulary, and no count depends on their values.
_SKIPPED: dict[Any, Callable[..., Tensor]] = {
    torch.ops.aten.mm.default: lambda left, right: left.new_zeros(len(left), right.shape[1]),
    torch.ops.aten.mm.out: lambda *_, out: out,
    torch.ops.aten.addmm_.default: lambda total, *_, **__: total,
}


def _launches(name: str, args: tuple[Any, ...]) -> int:
    if name in ("cat", "stack"):
        return math.ceil(len(args[0]) / _CAT_INPUTS_PER_LAUNCH)
    if name == "block_diag":  # a fill, and a copy for each block
        return 1 + len(args[0])
    if not name.startswith(("_foreach_", "_fused_adam")):
        return 1
    lists = [arg for arg in args[:4] if isinstance(arg, list) and arg and isinstance(arg[0], Tensor)]
    for first, *others in zip(*lists, strict=True):
        # CUDA then falls back on one launch for each tensor.
        if any(x.stride() != first.stride() or (x.dtype != first.dtype and "copy" not in name) for x in others):
            return len(lists[0])
    return math.ceil(len(lists[0]) / _TENSORS_PER_LAUNCH[len(lists) - 1])


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class Tally(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.launches: Counter[str] = Counter()
        self.reads: Counter[str] = Counter()
        self.collectives: list[tuple[str, int]] = []  # with the bytes of the whole buffer
        self.saved_bytes = self.peak_bytes = 0  # of tensors made inside
        self._live: dict[int, int] = {}
        self._saved: set[int] = set()
        self._live_bytes = 0

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        with (
            gpu_paths(lambda name: self.launches.update([name])),
            patch.multiple(Tensor, numpy=self._reading(Tensor.numpy), tolist=self._reading(Tensor.tolist)),
            torch.autograd.graph.saved_tensors_hooks(self._save, lambda tensor: tensor),
            self,
        ):
            yield

    def __torch_dispatch__(self, op: Any, _types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        name, inputs = op.overloadpacket.__name__, _tensors((args, kwargs))
        result = _SKIPPED.get(op, op)(*args, **(kwargs or {}))
        if op.namespace == "c10d":
            if inputs and inputs[0].is_floating_point():  # the rest are the hosts' messages
                self.collectives.append((name, max(tensor.nbytes for tensor in inputs)))
            return result
        if op.namespace != "aten" or op.is_view:
            return result
        known = {id(tensor.untyped_storage()) for tensor in inputs}
        for tensor in _tensors(result):
            if id(storage := tensor.untyped_storage()) not in known:
                self._track(storage)
        if name in _ALLOCATIONS:
            result.zero_()  # A kernel that is not run would leave NaNs, for which the step is skipped.
        elif name in _READS:
            self.reads[name] += 1
        elif name not in _FREE and any(tensor.numel() for tensor in _tensors(result) or inputs):
            self.launches[name] += _launches(name, args)
        return result

    def _reading(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def read(tensor: Tensor, **options: Any) -> Any:
            self.reads[method.__name__] += 1
            return method(tensor, **options)

        return read

    def _track(self, storage: torch.UntypedStorage) -> None:
        self._live[id(storage)] = storage.nbytes()
        self._live_bytes += storage.nbytes()
        self.peak_bytes = max(self.peak_bytes, self._live_bytes)
        weakref.finalize(storage, self._release, id(storage))

    def _release(self, key: int) -> None:
        self._live_bytes -= self._live.pop(key, 0)
        self._saved.discard(key)

    def _save(self, tensor: Tensor) -> Tensor:
        if (key := id(tensor.untyped_storage())) not in self._saved:
            self._saved.add(key)
            self.saved_bytes += self._live.get(key, 0)
        return tensor.detach()
