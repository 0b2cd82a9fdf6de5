"""Load a model's tokenizer, and give it a chat template if it needs one."""

import os
from typing import Any

from twinkle_mcore.runtime.hub import first_line, resolve_model
from twinkle_mcore.runtime.log import get_logger

_DEFAULT_CHAT_TEMPLATE = (
    r"{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
    r"{{ eos_token if message.role == 'assistant' else '' }}{{ '\n\n' }}{% endfor %}"
    r"{% if add_generation_prompt %}Assistant:{% endif %}"
)
_BARE_TEXT_TEMPLATE = (
    r"{% for message in messages %}{{ message.content }}"
    r"{{ eos_token if message.role == 'assistant' else '\n' }}{% endfor %}"
)


def load_tokenizer(model_id: str | os.PathLike[str], use_chat_template: bool) -> Any:
    tokenizer = _read_tokenizer(model_id)
    if not use_chat_template:
        _install(tokenizer, _BARE_TEXT_TEMPLATE)
    elif not tokenizer.chat_template:
        get_logger().info(f"{model_id} has no chat template, so turns are written as 'User: ...', 'Assistant: ...'.")
        _install(tokenizer, _DEFAULT_CHAT_TEMPLATE)
    return tokenizer


def adds_bos(tokenizer: Any) -> bool:
    """Whether the model was trained with a BOS before every text."""
    return tokenizer.bos_token is not None and tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]


def _read_tokenizer(model_id: str | os.PathLike[str]) -> Any:
    from transformers import AutoTokenizer

    folder = resolve_model(model_id, weights=False)
    # Given only a config, transformers builds an empty tokenizer that turns every text into nothing.
    if not any(any(folder.glob(pattern)) for pattern in ("tokenizer.json", "vocab.*", "*.model", "*.tiktoken")):
        raise FileNotFoundError(f"{model_id} has no tokenizer files.")
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # The tokenizers library reports a damaged file as a bare Exception.
        raise ValueError(f"The tokenizer of {model_id} could not be loaded: {first_line(error)}") from None
    if not tokenizer.is_fast:
        raise ValueError(f"The tokenizer of {model_id} gives no character offsets: it needs a tokenizer.json.")
    return tokenizer


def _install(tokenizer: Any, chat_template: str) -> None:
    """Give the tokenizer one of our templates, which begins with BOS if the model was trained with one."""
    if tokenizer.eos_token is None:
        raise ValueError("The tokenizer has no EOS token to end an answer with.")
    tokenizer.chat_template = "{{ bos_token }}" * adds_bos(tokenizer) + chat_template
