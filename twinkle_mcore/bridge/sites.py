"""Find the mapping of each tensor in a Megatron model, and so its place in the Hugging Face one."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor, nn

from twinkle_mcore.bridge.architecture import Architecture
from twinkle_mcore.bridge.mappings import Cut, Kind, Mapping
from twinkle_mcore.bridge.shards import Shard
from twinkle_mcore.layers.model import PackedModel
from twinkle_mcore.runtime.mesh import DeviceMesh


@dataclass(frozen=True)
class Site:
    """Tensors of a Megatron module, under the names of the Hugging Face modules or tensors that they hold."""

    module: nn.Module
    mapping: Mapping
    names: tuple[str, ...]
    cuts: dict[str, Cut]  # by the tensor's name in the module, as are the shards
    shards: dict[str, Shard]


def sites_of(chunk: PackedModel, architecture: Architecture, mesh: DeviceMesh) -> Iterator[Site]:
    """In the order of the forward pass, which Megatron's gradient buckets rely on."""
    options = architecture.options
    for path, module in chunk.named_modules():
        layer = 0
        if path.startswith("decoder.layers.") and path.count(".") > 2:
            _, _, index, path = path.split(".", 3)
            layer = options.layer_of(chunk.decoder.layers[int(index)].layer_number)
        tensors: dict[str, Tensor] = dict(module.named_parameters(recurse=False))
        if architecture.tied and module is getattr(chunk, "output_layer", None):
            tensors = {"weight": chunk.shared_embedding_or_output_weight()}
        if not tensors:
            continue
        mappings = {own.megatron: own for own in architecture.family.mappings if own.applies(options, layer)}
        for leaf, tensor in (*tensors.items(), *module.named_buffers(recurse=False)):
            if alone := mappings.get(f"{path}.{leaf}"):
                tensors.pop(leaf, None)
                yield _site(chunk, module, alone, layer, {leaf: tensor}, mesh)
        if tensors and path not in mappings:
            raise ValueError(f"No mapping of the {architecture.family.model_type} family covers {path}.")
        if tensors:
            yield _site(chunk, module, mappings[path], layer, tensors, mesh)


def _site(
    chunk: PackedModel, module: nn.Module, mapping: Mapping, layer: int, tensors: dict[str, Tensor], mesh: DeviceMesh
) -> Site:
    names, config = tuple(name.format(layer) for name in mapping.hugging_face), chunk.config
    of_experts = mapping.kind is Kind.EXPERTS
    cuts, shards = {}, {}
    for leaf, tensor in tensors.items():
        cuts[leaf] = Cut(leaf, tuple(tensor.shape), mesh.tp_rank, mesh.tp_world_size, config)
        if of_experts:
            count = config.num_moe_experts // mesh.ep_world_size
            held = range(mesh.ep_rank * count, (mesh.ep_rank + 1) * count)
            cuts[leaf] = Cut(leaf, tuple(tensor.shape), mesh.etp_rank, mesh.etp_world_size, config, held)
        parts = tuple(mapping.parts([mapping.tensor_name(name, leaf) for name in names], cuts[leaf]))
        replicated, partial = mapping.is_replicated(leaf), mapping.has_partial_gradient(leaf, config)
        shards[leaf] = Shard(tensor, parts, replicated, partial, of_experts=of_experts)
    if "weight" in tensors:
        vars(module)["site_name"] = names[0]
    return Site(module, mapping, names, cuts, shards)
