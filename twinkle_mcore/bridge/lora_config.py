"""What a `peft.LoraConfig` asks of a model. PEFT's own functions decide which modules match."""

import copy
import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any

from peft import LoraConfig
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.constants import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as DEFAULT_TARGETS
from peft.utils.other import get_pattern_key

from twinkle_mcore.bridge.architecture import Architecture
from twinkle_mcore.bridge.mappings import Kind
from twinkle_mcore.runtime.checks import one_of, positive_int
from twinkle_mcore.runtime.log import get_logger

_IMPLEMENTED = {
    *("r", "lora_alpha", "lora_dropout", "use_rslora", "rank_pattern", "alpha_pattern", "init_lora_weights"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save", "task_type"),
}
_DESCRIPTIVE = {"peft_type", "peft_version", "auto_mapping", "base_model_name_or_path", "revision", "inference_mode"}


def lora_config_from(settings: Mapping[str, Any], *, saved: bool = False) -> LoraConfig:
    """A file from a newer PEFT lists options that this one lacks; those that are switched off do no harm."""
    one_of("peft_type", settings.get("peft_type", "LORA"), ("LORA",))
    known = {field.name for field in dataclasses.fields(LoraConfig)}
    if unknown := [name for name, value in settings.items() if name not in known and (value or not saved)]:
        raise ValueError(f"LoraConfig has no option {', '.join(unknown)}.")
    return LoraConfig(**{name: value for name, value in settings.items() if name in known})


def _refuse_unimplemented(config: LoraConfig) -> None:
    defaults = LoraConfig()
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if field.name not in _IMPLEMENTED | _DESCRIPTIVE and value != getattr(defaults, field.name, None):
            raise ValueError(f"The LoRA option {field.name}={value!r} is not implemented.")
    one_of("task_type", config.task_type, (None, "CAUSAL_LM"))
    one_of("init_lora_weights", config.init_lora_weights, (True, False, "gaussian"))
    for rank in (config.r, *config.rank_pattern.values()):
        positive_int("A LoRA rank", rank)
    if not 0 <= config.lora_dropout < 1:
        raise ValueError(f"lora_dropout must be at least 0 and below 1, not {config.lora_dropout}.")


class LoraPlan:
    """The rank and scale of each adapted module, and the modules that are trained whole."""

    def __init__(self, config: LoraConfig, architecture: Architecture) -> None:
        if not isinstance(config, LoraConfig):
            raise TypeError(f"An adapter is a peft.LoraConfig, a dict or a saved folder, not {type(config).__name__}.")
        _refuse_unimplemented(config)
        modules = architecture.modules()
        self.config = copy.deepcopy(config)
        self.config.target_modules = _spelled_out_targets(config, architecture)
        try:
            self.saved_whole = self._modules_to_save(modules)
            targets = self._targets(modules)
            self.ranks = {name: self._setting(name, config.rank_pattern, config.r) for name in targets}
            alphas = {name: self._setting(name, config.alpha_pattern, config.lora_alpha) for name in targets}
        except re.error as error:
            raise ValueError(f"The LoRA pattern {error.pattern!r} is not a regular expression: {error}") from None
        divisor = math.sqrt if config.use_rslora else float
        self.scales = {name: alphas[name] / divisor(rank) for name, rank in self.ranks.items()}

    @staticmethod
    def _setting(name: str, patterns: Mapping[str, Any], default: Any) -> Any:
        return patterns.get(get_pattern_key(list(patterns), name), default)

    def _modules_to_save(self, modules: Mapping[str, Kind]) -> set[str]:
        saved = set()
        for wanted in self.config.modules_to_save or ():
            found = {name for name in modules if f".{wanted}." in f".{name}."}
            if not found:
                raise ValueError(f"modules_to_save names {wanted!r}, but this model has no such module.")
            saved |= found
        return saved

    def _targets(self, modules: Mapping[str, Kind]) -> list[str]:
        parents = {name.rsplit(".", cut)[0] for name in modules for cut in range(1, name.count(".") + 1)}
        targets = [name for name in (*modules, *sorted(parents)) if check_target_module_exists(self.config, name)]
        for name in targets:
            if modules.get(name) in (None, Kind.NORM):
                raise ValueError(f"target_modules matches {name}, but LoRA adapts only linear and embedding layers.")
        wanted = self.config.target_modules
        if not targets:
            known = ", ".join(sorted(_last_names(modules, Kind.LINEAR, Kind.EMBEDDING, Kind.HEAD)))
            raise ValueError(f"target_modules={wanted!r} matches nothing. This model has {known}.")
        if not isinstance(wanted, str):
            for target in sorted(wanted):
                if not any(f".{name}".endswith(f".{target}") for name in modules):
                    get_logger().warning("target_modules names %r, which this model does not have.", target)
        return targets


def _last_names(modules: Mapping[str, Kind], *kinds: Kind) -> set[str]:
    return {name.rpartition(".")[2] for name, kind in modules.items() if kind in kinds}


def _spelled_out_targets(config: LoraConfig, architecture: Architecture) -> str | set[str]:
    if config.target_modules is None:
        return set(DEFAULT_TARGETS[architecture.config.model_type])
    if not isinstance(config.target_modules, str):
        return set(config.target_modules)
    if config.target_modules.lower() == "all-linear":
        return _last_names(architecture.modules(), Kind.LINEAR)
    return config.target_modules
