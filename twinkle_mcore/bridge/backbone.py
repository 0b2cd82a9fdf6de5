"""This rank's share of a Megatron model, built in place."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from twinkle_mcore.bridge.architecture import Architecture
from twinkle_mcore.bridge.mappings import Kind
from twinkle_mcore.bridge.model_weights import ModelWeights, open_tensors
from twinkle_mcore.bridge.shards import Piece, Shard, shapes_of
from twinkle_mcore.bridge.sites import sites_of
from twinkle_mcore.bridge.sources import Generated, fill_pieces
from twinkle_mcore.layers.experts import Experts
from twinkle_mcore.layers.model import PackedModel
from twinkle_mcore.layers.rotary import Rotary
from twinkle_mcore.layers.stack import stack_spec
from twinkle_mcore.runtime.groups import LoneGroups, MeshGroups
from twinkle_mcore.runtime.log import get_logger
from twinkle_mcore.runtime.megatron_shim import megatron_on_host, point_megatron_at
from twinkle_mcore.runtime.messages import gather_values, together
from twinkle_mcore.runtime.seeds import seeded_generator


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
        self.tied = architecture.tied
        self.source: ModelWeights | None = None
        if architecture.options.experts:
            # Without it each TP rank would send the same tokens to the experts.
            self.mesh = replace(self.mesh, sequence_parallel=True)
        if self.device.type != "meta":
            point_megatron_at(self.device)
        self.config = architecture.megatron_config(self.mesh, dtype, recomputed_regions)
        self.collection = _megatron_groups(groups)
        self.rotary = Rotary(architecture.config, architecture.options, architecture.head_dim, self.device)
        self.chunks = [self._build_chunk(index) for index in range(self.mesh.vpp_size)]
        self.sites = [site for chunk in self.chunks for site in sites_of(chunk, architecture, self.mesh)]
        self.shards = list(self._own_shards())
        self.shapes = self.across_stages(shapes_of(self.shards))
        self.dtypes = self.across_stages({p.name: s.parameter.dtype for s in self.shards for p in s.parts})
        self.weight_count = sum(map(math.prod, self.shapes.values()))

    @classmethod
    def outline(cls, architecture: Architecture) -> "Backbone":
        """The whole model, uncut and without memory. It needs no device and no other rank."""
        with megatron_on_host(), warnings.catch_warnings(action="ignore"):  # Megatron's advice on training
            return cls(architecture, LoneGroups(), torch.float32)

    def across_stages[T](self, own: dict[str, T]) -> dict[str, T]:
        return {name: value for stage in gather_values(own, self.groups.host_pp) for name, value in stage.items()}

    def pieces(self) -> list[Piece]:
        return [shard.stored(self.mesh) for shard in self.shards]

    def open_weights(self, folder: Path) -> ModelWeights:
        files = open_tensors(folder, lambda: self.outline(self.architecture))
        weights = ModelWeights(files, self.architecture, self.shapes)
        weights.check_tied_head(tile for piece in self.pieces() for tile in piece.tiles())
        return weights

    def load(self, folder: Path) -> None:
        self.source = weights = together("checking weights", self.groups.host_world, lambda: self.open_weights(folder))
        together("loading weights", self.groups.host_world, lambda: fill_pieces(self.pieces(), weights))
        weights.close()

    def randomize(self, seed: int) -> None:
        gains = {f"{name}.weight" for name, mapping in self.architecture.modules().items() if mapping.plain_gain}

        def initial(name: str, shape: tuple[int, ...]) -> Tensor:
            if len(shape) == 1:
                starts_at_zero = name.endswith("bias") or self.architecture.options.norm == "rms_plus_one"
                return torch.zeros(shape) if starts_at_zero and name not in gains else torch.ones(shape)
            spread = self.architecture.config.initializer_range
            return torch.empty(shape).normal_(0, spread, generator=seeded_generator(seed, name))

        get_logger().info("load_weights=False: the model starts from random weights.")
        fill_pieces(self.pieces(), Generated(initial))

    def release_gathered(self) -> None:
        """FSDP keeps a root's weights whole after a forward pass, where they would miss the next update."""
        for chunk in self.chunks:
            if isinstance(chunk, FSDPModule):
                chunk.reshard()

    def note_unfrozen(self) -> None:
        """After a pass with frozen weights, the FSDP of torch 2.11 would reduce gradients in their own precision."""
        for module in (module for chunk in self.chunks for module in chunk.modules()):
            if isinstance(module, FSDPModule) and (group := module._get_fsdp_state()._fsdp_param_group):
                group._init_mp_dtypes()

    def _build_chunk(self, index: int) -> PackedModel:
        mesh, config = self.mesh, self.architecture.config
        position = index * mesh.pp_world_size + mesh.pp_rank
        with torch.device("meta"):
            chunk = PackedModel(
                config=self.config,
                hybrid_stack_spec=stack_spec(self.architecture.options),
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
        experts = [module for module in chunk.modules() if isinstance(module, Experts)]
        meshes = {True: self.groups.expert_fsdp_mesh(), False: self.groups.fsdp_mesh()}
        for module in (*experts, *chunk.decoder.layers, chunk):
            sharded = fully_shard(module, mesh=meshes[isinstance(module, Experts)], mp_policy=policy)
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)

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
        tp_dp_cp=groups.stage,
        ep=groups.ep,
        expt_tp=groups.etp,
        tp_ep=groups.etp_ep,
        expt_dp=groups.expert_data,
    )
