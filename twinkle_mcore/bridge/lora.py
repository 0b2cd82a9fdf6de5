"""An adapter's parameters. Their names are PEFT's, and their cuts follow from the base model's mappings."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from twinkle_mcore.bridge.backbone import Backbone, Site
from twinkle_mcore.bridge.lora_config import LoraPlan
from twinkle_mcore.bridge.mappings import Kind, RowParallel
from twinkle_mcore.bridge.shards import Shard, new_parameter, shapes_of
from twinkle_mcore.bridge.sources import Generated
from twinkle_mcore.bridge.tiles import Part
from twinkle_mcore.layers.adapter import AdapterWeights, LoraFactors, LoraSite, Replacement
from twinkle_mcore.runtime.seeds import seeded_generator

PEFT_PREFIX = "base_model.model."


def factor_names(module: str, kind: Kind) -> tuple[str, str]:
    stem = PEFT_PREFIX + module
    if kind is Kind.EMBEDDING:
        return f"{stem}.lora_embedding_A", f"{stem}.lora_embedding_B"
    return f"{stem}.lora_A.weight", f"{stem}.lora_B.weight"


class LoraAdapter:
    def __init__(self, plan: LoraPlan, backbone: Backbone) -> None:
        self.plan, self._backbone = plan, backbone
        self.weights = AdapterWeights()
        self.shards: list[Shard] = []
        self.factor_shards: list[Shard] = []
        for site in backbone.sites:
            self._add_factors(site)
            for leaf, shard in site.shards.items():
                self._add_replacement(site, leaf, shard)
        self.shapes = backbone.across_stages(shapes_of(self.shards))

    def initial_factors(self, *purpose: object) -> Generated:
        """PEFT's initial distributions: the product of A and B starts at zero unless `init_lora_weights` is off."""
        style = self.plan.config.init_lora_weights

        def initial(name: str, shape: tuple[int, ...]) -> Tensor:
            values, generator = torch.zeros(shape), seeded_generator(*purpose, name)
            if style and name.endswith(("lora_B.weight", "lora_embedding_A")):
                return values
            if "lora_embedding" in name:
                return values.normal_(generator=generator)
            if style == "gaussian":
                return values.normal_(0, 1 / shape[0], generator=generator)
            bound = 1 / math.sqrt(shape[1])
            return values.uniform_(-bound, bound, generator=generator)

        return Generated(initial)

    def _add_factors(self, site: Site) -> None:
        base = site.shards["weight"]
        adapted = [(name, part) for name, part in zip(site.names, base.parts, strict=True) if name in self.plan.ranks]
        if not adapted:
            return
        factors = []
        for name, part in adapted:
            a, b = self._factor_shards(site, name, part)
            self.factor_shards += [a, b]
            self.shards += [a, b]
            factors.append(LoraFactors(a.parameter, b.parameter, self.plan.scales[name]))
        height = base.parameter.shape[0]
        rows = None if site.mapping.kind is Kind.EMBEDDING else self._rows([part for _, part in adapted], height)
        self.weights.lora[site.module] = LoraSite(tuple(factors), rows, height, self.plan.config.lora_dropout)

    def _factor_shards(self, site: Site, module: str, base: Part) -> tuple[Shard, Shard]:
        rank, kind = self.plan.ranks[module], site.mapping.kind
        a_name, b_name = factor_names(module, kind)
        height, width = base.shape
        if kind is Kind.EMBEDDING:
            return self._whole(a_name, (rank, height), False), self._whole(b_name, (width, rank), False)
        if isinstance(site.mapping, RowParallel):
            columns = site.shards["weight"].parameter.shape[1]
            a = Part.whole(a_name, (rank, width), base.first_column)
            return self._shard((rank, columns), a), self._whole(b_name, (height, rank), True)
        b = Part(b_name, (height, rank), base.compact_runs())
        # The head's op sums the gradient that reaches A; elsewhere each rank's A sees only its own outputs.
        return self._whole(a_name, (rank, width), kind is not Kind.HEAD), self._shard((len(b.local_rows), rank), b)

    def _whole(self, name: str, shape: tuple[int, int], partial_gradient: bool) -> Shard:
        return replace(self._shard(shape, Part.whole(name, shape)), replicated=True, partial_gradient=partial_gradient)

    def _shard(self, shape: Sequence[int], part: Part) -> Shard:
        return Shard(new_parameter(shape, self._backbone.dtype, self._backbone.device), (part,))

    def _rows(self, parts: Sequence[Part], height: int) -> Tensor | None:
        rows = [row for part in parts for row in part.local_rows]
        if rows == list(range(height)):
            return None
        return torch.tensor(rows, dtype=torch.long, device=self._backbone.device)

    def _add_replacement(self, site: Site, leaf: str, base: Shard) -> None:
        for name, part in zip(site.names, base.parts, strict=True):
            if name not in self.plan.saved_whole:
                continue
            values = base.parameter.detach()
            values = values.full_tensor() if isinstance(values, DTensor) else values
            rows = self._rows([part], values.shape[0])
            parameter = torch.nn.Parameter(values.clone() if rows is None else values[rows])
            own_part = replace(part, name=PEFT_PREFIX + part.name, runs=part.compact_runs())
            self.shards.append(replace(base, parameter=parameter, parts=(own_part,)))
            self.weights.replacements.setdefault((site.module, leaf), []).append(Replacement(parameter, rows))
