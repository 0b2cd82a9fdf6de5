"""A model's weights by block, and which of them are trained. It needs only shapes, and holds for every mesh."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from twinkle_mcore.bridge.architecture import Architecture
from twinkle_mcore.bridge.expert_mappings import ExpertsDown
from twinkle_mcore.bridge.lora_config import LoraPlan
from twinkle_mcore.bridge.mappings import Kind, RowParallel
from twinkle_mcore.layers.latent_attention import Latent
from twinkle_mcore.layers.options import Mixer
from twinkle_mcore.runtime.mesh import DeviceMesh

type Shapes = Mapping[str, tuple[int, ...]]


class Count(NamedTuple):
    """Elements, by whether TP cuts them. Those of experts are also shared out by EP, and cut by the experts' TP."""

    cut: int = 0
    whole: int = 0
    experts_cut: int = 0
    experts_whole: int = 0

    @classmethod
    def total(cls, counts: Iterable["Count"]) -> Self:
        return cls(*map(sum, zip(*counts, strict=True)))

    def on_rank(self, mesh: DeviceMesh, sharers: int = 1, expert_sharers: int = 1) -> float:
        experts = (self.experts_cut / mesh.etp_world_size + self.experts_whole) / mesh.ep_world_size
        return (self.cut / mesh.tp_world_size + self.whole) / sharers + experts / expert_sharers

    def active(self, share_of_experts: float = 1.0) -> float:
        return self.cut + self.whole + (self.experts_cut + self.experts_whole) * share_of_experts


class _Tensor(NamedTuple):
    shape: tuple[int, ...]
    kind: Kind
    replicated: bool
    cut_by_inputs: bool
    is_trained: bool
    lora_rank: int

    def _elements(self, cut: int, whole: int = 0) -> Count:
        if self.kind is Kind.EXPERTS:
            return Count(experts_cut=cut, experts_whole=whole)
        return Count(whole=cut + whole) if self.replicated else Count(cut, whole)

    def weights(self) -> Count:
        return self._elements(math.prod(self.shape))

    def trained(self) -> Count:
        if not self.lora_rank:
            return self.weights() if self.is_trained else Count()
        b, a = (math.prod(self.shape[:-2]) * self.lora_rank * side for side in self.shape[-2:])
        if self.kind is Kind.EMBEDDING:
            return Count(whole=a + b)
        return self._elements(a, b) if self.cut_by_inputs else self._elements(b, a)


class Linears(NamedTuple):
    """Some of a block's linear layers. Those that are trained, or adapted, keep their input."""

    channels: int
    keep_input: bool

    @classmethod
    def of(cls, tensors: Sequence[_Tensor], side: int) -> Self:
        return cls(sum(t.shape[side] for t in tensors), any(t.is_trained or t.lora_rank for t in tensors))


@dataclass(frozen=True)
class Block:
    """A layer's attention or its MLP, the embedding, or the head."""

    weights: Count
    trained: Count
    widening: Linears  # column-parallel, by their outputs
    narrowing: Linears  # row-parallel, by their inputs
    replicated: Linears  # routers and latent projections, by their outputs

    @classmethod
    def of(cls, tensors: Sequence[_Tensor]) -> Self:
        linears = [tensor for tensor in tensors if tensor.kind is Kind.LINEAR and len(tensor.shape) == 2]
        return cls(
            Count.total(map(_Tensor.weights, tensors)),
            Count.total(map(_Tensor.trained, tensors)),
            Linears.of([tensor for tensor in linears if not (tensor.replicated or tensor.cut_by_inputs)], 0),
            Linears.of([tensor for tensor in linears if tensor.cut_by_inputs], 1),
            Linears.of([tensor for tensor in linears if tensor.replicated], 0),
        )


@dataclass(frozen=True)
class Layer:
    attention: Block
    mlp: Block
    mixer: Mixer | None
    has_experts: bool


class Inventory:
    """Without `lora` every weight is trained. A tied head is listed at both ends, as a pipeline holds it."""

    def __init__(self, architecture: Architecture, shapes: Shapes, lora: LoraPlan | None) -> None:
        self.architecture, self._lora, self.is_lora = architecture, lora, lora is not None
        embedding, head = (architecture.weight_name(kind) for kind in (Kind.EMBEDDING, Kind.HEAD))
        self._shapes, options = {**shapes, head: shapes[embedding]}, architecture.options
        self.layers = []
        for layer in architecture.layers:
            blocks = self._blocks(layer)
            self.layers.append(
                Layer(blocks["attention"], blocks["mlp"], options.mixer(layer), options.has_experts(layer))
            )
        self.embedding, self.head = blocks["embedding"], blocks["head"]

    @classmethod
    def from_config(cls, architecture: Architecture, lora: LoraPlan | None) -> Self:
        shapes = {name: tuple(tensor.shape) for name, tensor in architecture.skeleton().state_dict().items()}
        return cls(architecture, shapes, lora)

    def weight_count(self, *, active: bool = False) -> int:
        """`active` counts only the experts that one token goes to."""
        blocks = [self.head, *([] if self.architecture.tied else [self.embedding]), *self.layer_blocks()]
        return round(sum(block.weights.active(self.share_of_experts if active else 1) for block in blocks))

    def layer_blocks(self) -> list[Block]:
        return [block for layer in self.layers for block in (layer.attention, layer.mlp)]

    @property
    def share_of_experts(self) -> float:
        experts = self.architecture.options.experts
        return experts.per_token / experts.count if experts else 1.0

    def key_value_channels(self, mixer: Mixer | None) -> int:
        """Of one token, as attention sees them. A recurrent mixer has none."""
        if isinstance(mixer, Latent):
            return self.architecture.kv_heads * (mixer.plain_width + mixer.rotary_width + mixer.value_width)
        return 0 if mixer else 2 * self.architecture.kv_heads * self.architecture.head_dim

    def _blocks(self, layer: int) -> dict[str, Block]:
        tensors = defaultdict(list)
        for block, tensor in self._tensors(layer):
            tensors[block].append(tensor)
        return {block: Block.of(own) for block, own in tensors.items()}

    def _tensors(self, layer: int) -> Iterator[tuple[str, _Tensor]]:
        lora, options = self._lora, self.architecture.options
        for mapping in (mapping for mapping in self.architecture.family.mappings if mapping.applies(options, layer)):
            block = "mlp" if "mlp" in mapping.megatron else "attention"
            if "{}" not in mapping.hugging_face[0]:
                block = "embedding" if mapping.kind is Kind.EMBEDDING else "head"
            by_inputs = isinstance(mapping, RowParallel | ExpertsDown)
            for module in (pattern.format(layer) for pattern in mapping.hugging_face):
                is_trained = lora is None or module in lora.saved_whole
                for name, leaf in {mapping.tensor_name(module, leaf): leaf for leaf in ("bias", "weight")}.items():
                    if shape := self._shapes.get(name):
                        rank = lora.targets[name].rank if lora and name in lora.targets else 0
                        replicated = mapping.is_replicated(leaf)
                        yield block, _Tensor(shape, mapping.kind, replicated, by_inputs, is_trained, rank)
