"""What a model family declares."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field

from transformers import PreTrainedConfig

from twinkle_mcore.bridge.mappings import Mapping
from twinkle_mcore.bridge.stored_names import StoredNames
from twinkle_mcore.layers.options import LayerOptions


@dataclass(frozen=True)
class Family:
    """Mappings use the names that tensors have in a loaded transformers model, which are PEFT's too."""

    model_type: str
    layer_options: Callable[[PreTrainedConfig], LayerOptions]  # given the language model's config
    mappings: tuple[Mapping, ...]
    _: KW_ONLY
    stored: StoredNames = field(default_factory=StoredNames)
    must_be_unset: tuple[str, ...] = ()  # config settings that are not implemented
    auto_class: str = "AutoModelForCausalLM"  # of transformers, which builds the model that has those names
    other_modules: tuple[str, ...] = ()  # those of that model that are not trained here, such as a vision tower
