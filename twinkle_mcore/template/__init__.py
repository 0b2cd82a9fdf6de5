"""Chats to token ids and labels, by the model's own chat template."""

from twinkle_mcore.template.template import Qwen3_5Template, Template

TEMPLATES: dict[str, type[Template]] = {"Template": Template, "Qwen3_5Template": Qwen3_5Template}

__all__ = ["TEMPLATES", "Qwen3_5Template", "Template"]
