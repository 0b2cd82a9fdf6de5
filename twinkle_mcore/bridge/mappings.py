"""The layouts in which Megatron holds Hugging Face's modules. Each serves both directions."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import ClassVar

from twinkle_mcore.bridge.tiles import Part, Run
from twinkle_mcore.layers.stack import StackConfig


class Kind(Enum):
    """What PEFT would see the module as."""

    LINEAR = auto()
    HEAD = auto()
    EMBEDDING = auto()
    NORM = auto()


@dataclass(frozen=True)
class Cut:
    """One local tensor: `weight` or `bias`, its shape, and this rank's place in the TP group."""

    leaf: str
    shape: tuple[int, ...]
    tp_rank: int
    tp_size: int
    config: StackConfig


class Mapping:
    """A Megatron module and the Hugging Face modules in it. `{}` in a name stands for the layer."""

    kind: ClassVar[Kind] = Kind.LINEAR

    def __init__(self, megatron: str, *hugging_face: str) -> None:
        self.megatron, self.hugging_face = megatron, hugging_face

    def parts(self, names: Sequence[str], cut: Cut) -> list[Part]:
        """Which rows and columns of the named tensors this rank holds, and where."""
        raise NotImplementedError

    def is_replicated(self, leaf: str) -> bool:
        """Whether every TP rank holds the whole tensor."""
        return False

    def has_partial_gradient(self, leaf: str, config: StackConfig) -> bool:
        """Whether a replicated tensor sees different inputs on each TP rank."""
        return self.is_replicated(leaf) and config.sequence_parallel


class Norm(Mapping):
    kind = Kind.NORM

    def parts(self, names: Sequence[str], cut: Cut) -> list[Part]:
        return [Part.whole(names[0], cut.shape)]

    def is_replicated(self, leaf: str) -> bool:
        return True


class HeadNorm(Norm):
    """Applied to each attention head, and so to different heads on each rank."""

    def has_partial_gradient(self, leaf: str, config: StackConfig) -> bool:
        return True


class OutputNorm(Norm):
    """Applied after the tokens are gathered for the head."""

    def has_partial_gradient(self, leaf: str, config: StackConfig) -> bool:
        return False


class RowParallel(Mapping):
    """Cut along the input features."""

    def parts(self, names: Sequence[str], cut: Cut) -> list[Part]:
        if cut.leaf == "bias":
            return [Part.whole(names[0], cut.shape)]
        rows, columns = cut.shape
        return [Part.whole(names[0], (rows, columns * cut.tp_size), first_column=columns * cut.tp_rank)]

    def is_replicated(self, leaf: str) -> bool:
        return leaf == "bias"


class ColumnParallel(Mapping):
    """Cut along the output features. With several modules, as gate and up, each rank stacks its share of each."""

    def parts(self, names: Sequence[str], cut: Cut) -> list[Part]:
        rows = cut.shape[0] // len(names)
        shape = (rows * cut.tp_size, *cut.shape[1:])
        return [Part(name, shape, (Run(rows * cut.tp_rank, rows * index, rows),)) for index, name in enumerate(names)]


class QKV(Mapping):
    """Rows run q, k, v within each query group, and are then cut evenly."""

    def parts(self, names: Sequence[str], cut: Cut) -> list[Part]:
        groups, head_dim = cut.config.num_query_groups, cut.config.kv_channels
        heights = (cut.config.num_attention_heads // groups * head_dim, head_dim, head_dim)
        parts = []
        for index, (name, height) in enumerate(zip(names, heights, strict=True)):
            runs = [Run(group * height, group * sum(heights) + sum(heights[:index]), height) for group in range(groups)]
            parts.append(Part(name, (groups * height, *cut.shape[1:]), _own_runs(runs, cut)))
        return parts


class Embedding(Mapping):
    """Cut along a vocabulary that is padded to divide between the ranks."""

    kind = Kind.EMBEDDING

    def parts(self, names: Sequence[str], cut: Cut) -> list[Part]:
        vocab_size = cut.config.unpadded_vocab_size
        return [Part(names[0], (vocab_size, cut.shape[1]), _own_runs([Run(0, 0, vocab_size)], cut))]


class Head(Embedding):
    kind = Kind.HEAD


def _own_runs(runs: Sequence[Run], cut: Cut) -> tuple[Run, ...]:
    """Clip runs of the uncut Megatron tensor to this rank's rows."""
    first = cut.tp_rank * cut.shape[0]
    own = []
    for run in runs:
        start, stop = max(run.local_row, first), min(run.local_row + run.rows, first + cut.shape[0])
        if start < stop:
            own.append(Run(run.source_row + start - run.local_row, start - first, stop - start))
    return tuple(own)
