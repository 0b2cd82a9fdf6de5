from typing import Literal

from twinkle_mcore.cli.app import app
from twinkle_mcore.runtime.garbage import lasting_imports


@app.command
def convert(
    source: str,
    destination: str,
    /,
    *,
    to: Literal["megatron", "hf"],
    dtype: Literal["bf16", "fp16", "fp32"] | None = None,
    verify: bool = False,
    hf_config: str | None = None,
) -> None:
    """Convert between Hugging Face's files and Megatron's distributed checkpoint, on one CPU.

    Parameters
    ----------
    source
        A folder in either form, or a hub id. Block-FP8 weights are dequantized.
    destination
        A new or empty folder.
    to
        The form to write.
    dtype
        By default, each tensor keeps its own.
    verify
        Read the result back and compare every bit with the source.
    hf_config
        For a checkpoint that Megatron-LM wrote: the folder or hub id with its config and tokenizer.
    """
    with lasting_imports():
        from twinkle_mcore import convert as converter

    folder = converter.convert(source, destination, to=to, dtype=dtype, verify=verify, hf_config=hf_config)
    print(f"Wrote {folder}{', and verified every tensor' * verify}.")
