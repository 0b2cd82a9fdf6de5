"""The README of an export. It names no local path, since it is made to be published."""

from pathlib import Path

from huggingface_hub import ModelCardData

from twinkle_mcore.bridge.architecture import Architecture
from twinkle_mcore.bridge.lora_config import LoraPlan
from twinkle_mcore.checkpoint.description import is_hub_id
from twinkle_mcore.checkpoint.folder import MODEL_CARD
from twinkle_mcore.checkpoint.serving import Serving


def write_model_card(
    folder: Path, architecture: Architecture, base_name: str, plan: LoraPlan | None, *, merged: bool
) -> None:
    """`plan` is the adapter's, or None for a model that was trained whole."""
    model_type, auto_class = architecture.whole_config.model_type, architecture.family.auto_class
    hub_id, apart = base_name if is_hub_id(base_name) else None, plan is not None and not merged
    data = ModelCardData(
        library_name="peft" if apart else "transformers",
        base_model=hub_id,
        base_model_relation=hub_id and ("adapter" if apart else "finetune"),
        pipeline_tag="text-generation",
        tags=["twinkle-mcore", *["lora"] * apart],
    )
    base = f"`{hub_id}`" if hub_id else f"a `{model_type}` model"
    facts = ["Made with twinkle-mcore. The base model's licence applies."]
    code = [f"from transformers import {auto_class}", "", f'model = {auto_class}.from_pretrained("THIS_MODEL")']
    if plan is not None:
        layers = ", ".join(sorted({f"`{name.removesuffix('.weight').rpartition('.')[2]}`" for name in plan.targets}))
        rank, alpha = plan.config.r, plan.config.lora_alpha
        facts.insert(0, f"LoRA of rank {rank} and alpha {alpha} on {layers}{', merged into the weights' * merged}.")
    if plan is not None and apart:
        code[0] = f"from peft import PeftModel\n{code[0]}"
        code[-1] = f'base = {auto_class}.from_pretrained("{hub_id or "BASE_MODEL"}")'
        code.append('model = PeftModel.from_pretrained(base, "THIS_ADAPTER")')
        facts += filter(None, [Serving.of(plan, model_type).advice()])
    title = f"# An adapter for {base}" if apart else f"# A fine-tune of {base}"
    sections = [f"---\n{data.to_yaml()}\n---", title, *facts, "\n".join(["```python", *code, "```"])]
    (folder / MODEL_CARD).write_text("\n\n".join(sections) + "\n", encoding="utf-8")
