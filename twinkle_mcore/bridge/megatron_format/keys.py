"""The keys under which stock megatron-core stores the tensors of our modules, whose names are its own already."""

import math
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

from twinkle_mcore.bridge.mappings import Kind
from twinkle_mcore.bridge.tiles import Part, whole_box

if TYPE_CHECKING:
    from twinkle_mcore.bridge.backbone import Backbone

CARRIED_PREFIX = "hugging_face."  # of the tensors that are kept under their own names
_EMBEDDING = "embedding.word_embeddings.weight"
_IN_LAYER = re.compile(r"decoder\.layers\.(\d+)\.(.*)")
# Transformer Engine keeps a norm's weight in the linear layer that follows it.
_FUSED_NORMS = {
    "input_layernorm": ("self_attention.linear_qkv", "self_attention.in_proj"),
    "pre_mlp_layernorm": ("mlp.linear_fc1",),
    "self_attention.q_layernorm": ("self_attention.linear_q_up_proj",),
    "self_attention.kv_layernorm": ("self_attention.linear_kv_up_proj",),
}
_RENAMED = {
    "mlp.shared_experts.gate.weight": "mlp.shared_experts.gate_weight",
    "post_self_attn_layernorm.weight": "self_attention.linear_proj.post_layernorm.weight",
    "post_mlp_layernorm.weight": "mlp.linear_fc2.post_layernorm.weight",
}
_DELTA_SECTIONS = ("query", "key", "value", "z", "beta", "alpha")


@dataclass(frozen=True)
class Naming:
    """GPTModel stacks its layers along a first axis or numbers them. HybridModel numbers each half of a layer."""

    layers: Literal["stacked", "numbered", "hybrid"]
    prefix: str = ""

    @classmethod
    def found_in(cls, keys: Collection[str]) -> "Naming":
        prefixes = [key.removesuffix(_EMBEDDING) for key in keys if key.endswith(_EMBEDDING)]
        prefix = min((prefix for prefix in prefixes if not is_training_state(prefix)), key=len, default="")
        if f"{prefix}decoder.final_norm.weight" in keys:
            return cls("hybrid", prefix)
        numbered = any(_IN_LAYER.match(key.removeprefix(prefix)) for key in keys)
        return cls("numbered" if numbered else "stacked", prefix)

    @classmethod
    def written_for(cls, outline: "Backbone") -> "Naming":
        """As a GPTModel asks for them by default."""
        options = outline.architecture.options
        kinds = {(options.pattern(layer), options.mixer(layer)) for layer in outline.architecture.layers}
        return cls("stacked" if len(kinds) == 1 else "numbered")


def is_training_state(key: str) -> bool:
    return re.match(r"(chained_\d+\.)*(optimizer|rng_state|rerun_state_machine|opt_param_scheduler)\b", key) is not None


class Slab(NamedTuple):
    """A tensor's rows from `first_row` on, which a key holds at `place` on its stacked axes."""

    key: str
    place: tuple[int, ...]
    counts: tuple[int, ...]  # the lengths of those axes
    shape: tuple[int, ...]
    first_row: int = 0

    @property
    def position(self) -> int:
        return sum(own * math.prod(self.counts[axis + 1 :]) for axis, own in enumerate(self.place))

    @property
    def rows(self) -> int:
        return whole_box(self.shape).rows

    def split(self, heights: dict[str, int]) -> list["Slab"]:
        """Into consecutive ones, by the endings of their keys."""
        slabs, row = [], self.first_row
        for ending, height in heights.items():
            slabs.append(self._replace(key=self.key + ending, shape=(height, *self.shape[1:]), first_row=row))
            row += slabs[-1].rows
        return slabs


@dataclass(frozen=True)
class MegatronTensor:
    """An uncut tensor of the model, and the Hugging Face tensors in it."""

    kind: Kind
    shape: tuple[int, ...]
    parts: tuple[Part, ...]
    spellings: list[list[Slab]]  # Layer specs disagree on some names, so it is written under each.
    shift: int = 0  # added to the Hugging Face values

    def forms(self) -> Iterator[list[Slab]]:
        """The ways in which a checkpoint may hold it."""
        yield from self.spellings
        slabs = self.spellings[0]
        if self.kind is Kind.EXPERTS:  # with `singleton_local_shards`, each expert has keys of its own
            slabs = list(map(_unstacked_expert, slabs))
            yield slabs
        if ".linear_fc1." in slabs[0].key:  # and so have the gate and the up projection
            half = slabs[0].shape[0] // 2
            yield [own for slab in slabs for own in slab.split({"_w": half, "_v": half})]


def megatron_tensors(outline: "Backbone", naming: Naming) -> Iterator[MegatronTensor]:
    """Every tensor of the model, a tied head included."""
    options = outline.architecture.options
    paths = {module: path for path, module in outline.chunks[0].named_modules()}
    modules = set(paths.values())
    for site in outline.sites:
        path, start, block = paths[site.module], "", ""
        place: tuple[int, ...] = ()
        if inside := _IN_LAYER.fullmatch(path):
            layer, path, block = options.layer_of(int(inside[1]) + 1), inside[2], f"decoder.layers.{inside[1]}."
            start = block if naming.layers == "hybrid" else f"decoder.layers.{layer}."
            if naming.layers == "stacked":
                start, place = "decoder.layers.", (layer,)
        elif naming.layers != "hybrid":
            path = path.replace("final_norm", "final_layernorm")
        counts = (len(outline.architecture.layers),) * len(place)
        # The local spec gives the norm before experts the name that it would have before a dense MLP.
        linears = [own for own in _FUSED_NORMS.get(path, ()) if block + own in modules or own.startswith("mlp.")]
        for leaf, shard in site.shards.items():
            names = [*(f"{own}.layer_norm_{leaf}" for own in linears), _RENAMED.get(f"{path}.{leaf}", f"{path}.{leaf}")]
            shape = tuple(shard.parameter.shape)
            spellings = [[Slab(naming.prefix + start + name, place, counts, shape)] for name in names]
            if site.mapping.kind is Kind.EXPERTS:
                spellings = [_each_expert(spellings[0][0], outline.config.num_moe_experts)]
            elif path in ("self_attention.in_proj", "self_attention.conv1d"):
                heights = [run.rows * shape[0] // whole_box(shape).rows for part in shard.parts for run in part.runs]
                endings = (f".{section}" for section in _DELTA_SECTIONS)
                spellings = [spellings[0][0].split(dict(zip(endings, heights, strict=False)))]
            # Megatron centres all of a model's norms on zero, or none.
            shift = -1 if site.mapping.plain_gain and options.norm == "rms_plus_one" else 0
            yield MegatronTensor(site.mapping.kind, shape, shard.parts, spellings, shift)


def _each_expert(stacked: Slab, experts: int) -> list[Slab]:
    key, height = stacked.key.replace(".experts.", ".experts.experts."), stacked.shape[0] // experts
    counts, shape = (*stacked.counts, experts), (height, stacked.shape[1])
    return [Slab(key, (*stacked.place, expert), counts, shape, expert * height) for expert in range(experts)]


def _unstacked_expert(slab: Slab) -> Slab:
    key = slab.key.replace(".experts.linear", f".experts.{slab.place[-1]}.linear")
    return slab._replace(key=key, place=slab.place[:-1], counts=slab.counts[:-1])


def extra_state_keys(slab: Slab) -> list[str]:
    """The objects that a stock model asks for beside a tensor. They hold nothing unless it was trained in FP8."""
    module = slab.key[: slab.key.rindex(".weight")] if ".weight" in slab.key else None
    if module is None:
        return []
    modules = [module, *([module.removesuffix("linear_proj") + "core_attention"] * module.endswith("linear_proj"))]
    shard = "_".join(".".join(map(str, numbers)) for numbers in (slab.place or (0,), slab.counts or (1,)))
    return [f"{own}._extra_state/shard_{shard}" for own in modules]
