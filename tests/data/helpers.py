"""Byte-level tokenizers built on the spot, and shorthands for writing chats and reading labels."""

import re
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from twinkle_mcore.dataset import Dataset, DatasetMeta
from twinkle_mcore.runtime.mesh import DeviceMesh

CHATML = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_MARKER = re.compile(
    r"<[|\uff5c][^\s<>'\"]+>|<\w+\|>|</?(?:think|tool_call|tool_response|assistant|user|\w+_of_\w+)>|\[/?[A-Z_]{4,}\]"
)


def write_tokenizer(folder: Path, chat_template: str | None, eos: str = "</s>") -> Path:
    """One token per byte and per marker. It adds BOS by itself, and pads with EOS."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<s>", eos, *sorted(set(_MARKER.findall(chat_template or "")))])
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 256)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token=eos, pad_token=eos)
    tokenizer.chat_template = chat_template
    tokenizer.save_pretrained(folder)
    return folder


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def chat(*contents):
    """User and assistant turns in alternation."""
    return {"messages": [say(("user", "assistant")[index % 2], text) for index, text in enumerate(contents)]}


def call(arguments, call_id="call00001"):
    return {"type": "function", "id": call_id, "function": {"name": "weather", "arguments": arguments}}


def encoded(template, *rows, kind=Dataset, **options):
    dataset = kind(DatasetMeta(data=list(rows)))
    dataset.set_template(template)
    dataset.encode(**options)
    return dataset


def labelled(template, feature):
    """The text of each run of labels."""
    runs = groupby(feature["labels"], lambda label: label != -100)
    return [template.decode(list(run)) for is_labelled, run in runs if is_labelled]


@dataclass
class Rank:
    """One data rank's view of a mesh."""

    data_rank: int
    data_world_size: int
    get_slice = DeviceMesh.get_slice


def run(loader, epochs):
    """Each batch up to the end of the last epoch, with the state after it."""
    return [(batch, loader.get_state()) for _ in range(loader.epoch, epochs) for batch in loader]
