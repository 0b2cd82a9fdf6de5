from typing import Literal

from twinkle_mcore.cli.app import app


@app.command
def merge(
    base: str, adapter: str, destination: str, /, *, dtype: Literal["bf16", "fp16", "fp32"] | None = None
) -> None:
    """Merge a LoRA adapter into its base model, on one CPU, and write a Hugging Face model.

    Parameters
    ----------
    base
        A Hugging Face folder, a converted one, or a hub id.
    adapter
        A PEFT adapter's folder or hub id.
    destination
        A new or empty folder.
    dtype
        By default, the base model's.
    """
    from twinkle_mcore import convert as converter

    print(f"Wrote {converter.merge(base, adapter, destination, dtype=dtype)}.")
