"""Open saved weights and check them against a model, before anything in the model changes."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from peft import LoraConfig

from twinkle_mcore.bridge.architecture import Architecture
from twinkle_mcore.bridge.backbone import Backbone
from twinkle_mcore.bridge.lora import LoraAdapter
from twinkle_mcore.bridge.lora_config import PEFT_PREFIX, LoraPlan, lora_config_from
from twinkle_mcore.bridge.sources import TensorFiles
from twinkle_mcore.bridge.tiles import Tile
from twinkle_mcore.checkpoint.description import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from twinkle_mcore.checkpoint.folder import finish_interrupted_save
from twinkle_mcore.checkpoint.manifest import verify_files
from twinkle_mcore.checkpoint.state import STATE_FOLDER, TRAINER_STATE
from twinkle_mcore.runtime.files import read_json
from twinkle_mcore.runtime.groups import MeshGroups, on_first_rank
from twinkle_mcore.runtime.messages import together


def verify_checkpoint(folder: Path, groups: MeshGroups, with_state: bool) -> None:
    """Collective. Configs and tokenizer files are the user's to edit, so they are not checked."""

    def wanted(name: str) -> bool:
        return with_state if name == TRAINER_STATE or name.startswith(STATE_FOLDER) else name.endswith(".safetensors")

    group = groups.host_world
    on_first_rank(lambda: finish_interrupted_save(folder))
    together("verifying", group, lambda: verify_files(folder, wanted, group.rank(), group.size()))


def holds_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).is_file()


def saved_lora_config(folder: Path) -> LoraConfig:
    if not holds_adapter(folder):
        raise FileNotFoundError(f"{folder} has no {ADAPTER_CONFIG}, so it is not a PEFT adapter.")
    return lora_config_from(read_json(folder / ADAPTER_CONFIG), saved=True)


def held_tiles(backbone: Backbone, name: str) -> Iterator[Tile]:
    """What this rank has of a base tensor."""
    shards = (shard for site in backbone.sites for shard in site.shards.values())
    return (tile for shard in shards for tile in shard.stored(backbone.mesh).tiles() if tile.name == name)


def open_adapter_weights(
    folder: Path, adapter: LoraAdapter, architecture: Architecture, base_tiles: Callable[[str], Iterable[Tile]]
) -> TensorFiles:
    config = saved_lora_config(folder)
    saved = adapter.plan if config == adapter.plan.asked else LoraPlan(config, architecture)
    files = TensorFiles([folder / ADAPTER_WEIGHTS])
    # PEFT stores the base embedding or head beside its LoRA factors, in case the vocabulary was resized.
    copies = {f"{PEFT_PREFIX}{name.removesuffix('.weight')}.base_layer.weight": name for name in adapter.plan.targets}
    # AutoModelForCausalLM builds a multimodal checkpoint's language model alone, where names are shorter.
    shorter = {name.replace(".language_model.", "."): name for name in adapter.saved_shapes.keys() - files.shapes}
    for stored_name in shorter.keys() & files.shapes:
        files.alias(shorter[stored_name], stored_name)
    files.check(adapter.saved_shapes, spare={*copies, *shorter})
    for name, target in adapter.plan.targets.items():
        if (scale := saved.targets[name].scale if name in saved.targets else None) != target.scale:
            raise ValueError(
                f"{folder} scales {name} by {scale} but this adapter by {target.scale}: "
                "lora_alpha, alpha_pattern or use_rslora differ."
            )
    for name, base in copies.items():
        if name in files.shapes and not all(files.matches(tile, name) for tile in base_tiles(base)):
            raise ValueError(f"{folder} holds a {base} that differs from this base model's.")
    return files
