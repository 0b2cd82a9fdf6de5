"""The layouts in which Megatron holds Hugging Face's tensors. Each serves both directions, and cuts LoRA too."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import ClassVar, NamedTuple, Self

from twinkle_mcore.bridge.tiles import Part, Run
from twinkle_mcore.layers.options import LayerOptions, StackConfig

type Condition = Callable[[LayerOptions, int], bool]


class Kind(Enum):
    """What PEFT would see the module as."""

    LINEAR = auto()
    HEAD = auto()
    EMBEDDING = auto()
    EXPERTS = auto()
    OTHER = auto()  # LoRA cannot adapt it


@dataclass(frozen=True)
class Cut:
    """One local tensor: its name in its module, its shape, and this rank's place among those that cut it."""

    leaf: str
    shape: tuple[int, ...]
    tp_rank: int  # for experts, in the expert TP group
    tp_size: int
    config: StackConfig
    experts: range = range(0)  # those that this rank holds


class Factor(NamedTuple):
    """What a rank holds of LoRA's A or B."""

    shape: tuple[int, ...]
    part: Part
    replicated: bool = False
    partial_gradient: bool = False

    @classmethod
    def whole(cls, name: str, shape: tuple[int, int], partial_gradient: bool) -> Self:
        return cls(shape, Part.whole(name, shape), True, partial_gradient)


class Mapping:
    """A Megatron module and the Hugging Face modules in it, or one tensor of each. `{}` stands for the layer."""

    kind: ClassVar[Kind] = Kind.LINEAR
    names_tensors: ClassVar[bool] = False
    plain_gain: ClassVar[bool] = False  # multiplies as it is, even where the family's other norms add one

    def __init__(self, megatron: str, *hugging_face: str) -> None:
        self.megatron, self.hugging_face = megatron, hugging_face
        self.applies: Condition = lambda options, layer: True

    def tensor_name(self, name: str, leaf: str = "weight") -> str:
        return name if self.names_tensors else f"{name}.{leaf}"

    def parts(self, names: Sequence[str], cut: Cut) -> list[Part]:
        """Which rows and columns of the named tensors this rank holds, and where."""
        raise NotImplementedError

    def is_replicated(self, leaf: str) -> bool:
        """Whether every TP rank holds the whole tensor."""
        return False

    def has_partial_gradient(self, leaf: str, config: StackConfig) -> bool:
        """Whether a replicated tensor sees different inputs on each TP rank."""
        return self.is_replicated(leaf) and config.sequence_parallel

    def factors(self, base: Part, cut: Cut, rank: int, a: str, b: str) -> tuple[Factor, Factor]:
        """LoRA on a weight that is cut by rows. Each rank's A sees only its own outputs."""
        height, width = base.shape
        own_b = Factor((len(base.local_rows), rank), Part(b, (height, rank), base.compact_runs()))
        return Factor.whole(a, (rank, width), True), own_b


def when(condition: Condition, *mappings: Mapping) -> tuple[Mapping, ...]:
    """The mappings, for those layers alone of which `condition(options, layer)` holds."""

    def limited(mapping: Mapping) -> Mapping:
        own = copy.copy(mapping)
        own.applies = lambda options, layer: condition(options, layer) and mapping.applies(options, layer)
        return own

    return tuple(map(limited, mappings))


def renamed(old: str, new: str, *mappings: Mapping) -> tuple[Mapping, ...]:
    """The mappings, for Hugging Face names that begin with `new` in place of `old`."""
    copies = tuple(map(copy.copy, mappings))
    for own in copies:
        own.hugging_face = tuple(new + n.removeprefix(old) if n.startswith(old) else n for n in own.hugging_face)
    return copies


class Replicated(Mapping):
    """A linear layer that is whole on every TP rank, such as a router."""

    def parts(self, names: Sequence[str], cut: Cut) -> list[Part]:
        return [Part.whole(names[0], cut.shape)]

    def is_replicated(self, leaf: str) -> bool:
        return True

    def factors(self, base: Part, cut: Cut, rank: int, a: str, b: str) -> tuple[Factor, Factor]:
        (height, width), partial = base.shape, self.has_partial_gradient(cut.leaf, cut.config)
        return Factor.whole(a, (rank, width), partial), Factor.whole(b, (height, rank), partial)


class Norm(Replicated):
    kind = Kind.OTHER


class Buffer(Norm):
    """A stored tensor that is never trained."""

    names_tensors = True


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

    def factors(self, base: Part, cut: Cut, rank: int, a: str, b: str) -> tuple[Factor, Factor]:
        height, width = base.shape
        own_a = Factor((rank, cut.shape[1]), Part.whole(a, (rank, width), base.first_column))
        return own_a, Factor.whole(b, (height, rank), True)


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
            parts.append(Part(name, (groups * height, *cut.shape[1:]), own_runs(runs, cut)))
        return parts


class _Vocabulary(Mapping):
    """Cut along a vocabulary that is padded to divide between the ranks."""

    def parts(self, names: Sequence[str], cut: Cut) -> list[Part]:
        vocab_size = cut.config.unpadded_vocab_size
        return [Part(names[0], (vocab_size, cut.shape[1]), own_runs([Run(0, 0, vocab_size)], cut))]


class Embedding(_Vocabulary):
    kind = Kind.EMBEDDING

    def factors(self, base: Part, cut: Cut, rank: int, a: str, b: str) -> tuple[Factor, Factor]:
        height, width = base.shape
        return Factor.whole(a, (rank, height), False), Factor.whole(b, (width, rank), False)


class Head(_Vocabulary):
    kind = Kind.HEAD

    def factors(self, base: Part, cut: Cut, rank: int, a: str, b: str) -> tuple[Factor, Factor]:
        whole_a, own_b = super().factors(base, cut, rank, a, b)
        return whole_a._replace(partial_gradient=False), own_b  # the head's op sums the gradient that reaches A


def own_runs(runs: Sequence[Run], cut: Cut) -> tuple[Run, ...]:
    """Clip runs of the uncut Megatron tensor to this rank's rows."""
    first = cut.tp_rank * cut.shape[0]
    own = []
    for run in runs:
        start, stop = max(run.local_row, first), min(run.local_row + run.rows, first + cut.shape[0])
        if start < stop:
            own.append(Run(run.source_row + start - run.local_row, start - first, stop - start))
    return tuple(own)
