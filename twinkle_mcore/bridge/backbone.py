"""This rank's share of a Megatron model, built in place."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from twinkle_mcore.bridge.architecture import Architecture
from twinkle_mcore.bridge.mappings import Cut, Kind, Mapping
from twinkle_mcore.bridge.shards import Piece, Shard, shapes_of
from twinkle_mcore.bridge.sources import Generated, TensorFiles, fill_pieces
from twinkle_mcore.layers.model import PackedModel
from twinkle_mcore.layers.rotary import Rotary
from twinkle_mcore.layers.stack import LAYER_PATTERN
from twinkle_mcore.runtime.groups import MeshGroups
from twinkle_mcore.runtime.log import get_logger
from twinkle_mcore.runtime.megatron_shim import point_megatron_at
from twinkle_mcore.runtime.messages import gather_values, together
from twinkle_mcore.runtime.seeds import seeded_generator


@dataclass(frozen=True)
class Site:
    """A Megatron module and its tensors, under the names of the Hugging Face modules that it holds."""

    module: nn.Module
    mapping: Mapping
    names: tuple[str, ...]
    shards: dict[str, Shard]  # by "weight" and "bias"


class Backbone:
    """The base model: pipeline chunks, frozen and zeroed until `load` fills them."""

    def __init__(
        self,
        architecture: Architecture,
        groups: MeshGroups,
        dtype: torch.dtype,
        recomputed_regions: tuple[str, ...] = (),
    ) -> None:
        self.architecture, self.groups, self.mesh = architecture, groups, groups.mesh
        self.device, self.dtype = groups.device, dtype
        self.tied = bool(architecture.config.tie_word_embeddings)
        point_megatron_at(self.device)
        self.config = architecture.megatron_config(self.mesh, dtype, recomputed_regions)
        self.collection = _megatron_groups(groups)
        self.rotary = Rotary(architecture.config, architecture.head_dim, self.device)
        self.chunks = [self._build_chunk(index) for index in range(self.mesh.vpp_size)]
        self.sites = [site for chunk in self.chunks for site in self._sites_of(chunk)]
        self.shards = list(self._own_shards())
        self.shapes = self.across_stages(shapes_of(self.shards))
        self.weight_count = sum(map(math.prod, self.shapes.values()))

    def across_stages[T](self, own: dict[str, T]) -> dict[str, T]:
        return {name: value for stage in gather_values(own, self.groups.host_pp) for name, value in stage.items()}

    def pieces(self) -> list[Piece]:
        return [shard.stored(self.mesh) for shard in self.shards]

    def check(self, files: TensorFiles) -> None:
        head, embedding = (self.architecture.weight_name(kind) for kind in (Kind.HEAD, Kind.EMBEDDING))
        if self.tied and head in files.shapes and embedding not in files.shapes:
            files.alias(embedding, head)
        derived = {name for name in files.shapes if name.endswith(self.architecture.family.derived_suffixes)}
        files.check(self.shapes, spare={*derived, head})
        if self.tied and head in files.shapes:
            tiles = [tile for piece in self.pieces() for tile in piece.tiles() if tile.name == embedding]
            for tile in tiles:
                stored = tile._replace(values=torch.empty_like(tile.values))
                files.fill(stored)
                if not files.matches(stored, head):
                    raise ValueError(
                        f"{files.folder} sets tie_word_embeddings, but its {head} differs from {embedding}. "
                        "Set tie_word_embeddings to false in its config.json."
                    )

    def load(self, files: TensorFiles) -> None:
        together("checking weights", self.groups.host_world, lambda: self.check(files))
        together("loading weights", self.groups.host_world, lambda: fill_pieces(self.pieces(), files))
        files.close()

    def randomize(self, seed: int) -> None:
        def initial(name: str, shape: tuple[int, ...]) -> Tensor:
            if len(shape) == 1:
                return torch.zeros(shape) if name.endswith("bias") else torch.ones(shape)
            spread = self.architecture.config.initializer_range
            return torch.empty(shape).normal_(0, spread, generator=seeded_generator(seed, name))

        get_logger().info("load_weights=False: the model starts from random weights.")
        fill_pieces(self.pieces(), Generated(initial))

    def release_gathered(self) -> None:
        """FSDP keeps a root's weights whole after a forward pass, where they would miss the next update."""
        for chunk in self.chunks:
            if isinstance(chunk, FSDPModule):
                chunk.reshard()

    def _build_chunk(self, index: int) -> PackedModel:
        mesh, config = self.mesh, self.architecture.config
        position = index * mesh.pp_world_size + mesh.pp_rank
        with torch.device("meta"):
            chunk = PackedModel(
                config=self.config,
                hybrid_stack_spec=self.architecture.spec(),
                vocab_size=-(-config.vocab_size // mesh.tp_world_size) * mesh.tp_world_size,
                max_sequence_length=config.max_position_embeddings,
                hybrid_layer_pattern=self.architecture.layer_pattern(mesh),
                pre_process=position == 0,
                post_process=position == mesh.pp_world_size * mesh.vpp_size - 1,
                share_embeddings_and_output_weights=self.tied,
                position_embedding_type="none",
                pg_collection=self.collection,
                vp_stage=index if mesh.vpp_size > 1 else None,
            )
        attributes = {name: vars(parameter) for name, parameter in chunk.named_parameters()}
        if mesh.fsdp_world_size > 1:
            self._shard_with_fsdp(chunk)
        chunk.to_empty(device=self.device).requires_grad_(False)
        for name, parameter in chunk.named_parameters():
            vars(parameter).update(attributes[name])
            parameter.detach().zero_()  # padded vocabulary rows stay so
        return chunk

    def _shard_with_fsdp(self, chunk: PackedModel) -> None:
        policy = MixedPrecisionPolicy(reduce_dtype=torch.float32, cast_forward_inputs=False)
        mesh = self.groups.fsdp_mesh()
        for module in (*chunk.decoder.layers, chunk):
            fully_shard(module, mesh=mesh, mp_policy=policy)
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)

    def _sites_of(self, chunk: PackedModel) -> Iterator[Site]:
        """In the order of the forward pass, which Megatron's gradient buckets rely on."""
        mappings = {mapping.megatron: mapping for mapping in self.architecture.family.mappings}
        for path, module in chunk.named_modules():
            layer = None
            if path.startswith("decoder.layers.") and path.count(".") > 2:
                _, _, index, path = path.split(".", 3)
                layer = (chunk.decoder.layers[int(index)].layer_number - 1) // len(LAYER_PATTERN)
            mapping, tensors = mappings.get(path), dict(module.named_parameters(recurse=False))
            if mapping and mapping.kind is Kind.HEAD and self.tied:
                tensors = {"weight": chunk.shared_embedding_or_output_weight()}
            if not tensors:
                continue
            if mapping is None:
                raise ValueError(f"No mapping of the {self.architecture.family.model_type} family covers {path}.")
            names = tuple(name.format(layer) for name in mapping.hugging_face)
            module.site_name = names[0]
            shards = {leaf: self._shard(mapping, names, leaf, tensor) for leaf, tensor in tensors.items()}
            yield Site(module, mapping, names, shards)

    def _shard(self, mapping: Mapping, names: tuple[str, ...], leaf: str, parameter: nn.Parameter) -> Shard:
        cut = Cut(leaf, tuple(parameter.shape), self.mesh.tp_rank, self.mesh.tp_world_size, self.config)
        parts = tuple(mapping.parts([f"{name}.{leaf}" for name in names], cut))
        return Shard(parameter, parts, mapping.is_replicated(leaf), mapping.has_partial_gradient(leaf, self.config))

    def _own_shards(self) -> Iterator[Shard]:
        """Each parameter once. A tied head is the embedding: the same tensor, or on a pipeline its copy."""
        embedding = self.architecture.weight_name(Kind.EMBEDDING)
        for site in self.sites:
            if not self.tied or site.mapping.kind not in (Kind.EMBEDDING, Kind.HEAD):
                yield from site.shards.values()
            elif self.mesh.pp_world_size > 1 or site.mapping.kind is Kind.EMBEDDING:
                shard = site.shards["weight"]
                parts = (replace(shard.parts[0], name=embedding),)
                yield replace(shard, parts=parts, tied_across_stages=self.mesh.pp_world_size > 1)


def _megatron_groups(groups: MeshGroups) -> ProcessGroupCollection:
    return ProcessGroupCollection(
        tp=groups.tp,
        cp=groups.cp,
        pp=groups.pp,
        tp_cp=groups.tp_cp,
        dp=groups.data,
        dp_cp=groups.data_cp,
        embd=groups.first_and_last_stage,
        pos_embd=None,
        ep=groups.alone,
        expt_dp=groups.data_cp,
    )
