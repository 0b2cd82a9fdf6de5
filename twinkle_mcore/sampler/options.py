"""The built-in sampler's `engine_args`, under vLLM's names where it has them."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

import torch

from twinkle_mcore.runtime.checks import one_of, positive_int

_DTYPES = {"auto": None, "float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclass(frozen=True)
class EngineOptions:
    dtype: torch.dtype | None = None
    max_model_len: int | None = None
    max_num_seqs: int = 128
    max_num_batched_tokens: int = 2048
    max_cache_tokens: int | None = None
    max_loras: int = 8

    @classmethod
    def of(cls, engine_args: Mapping[str, Any]) -> Self:
        for name in engine_args:
            one_of("The engine_args key", name, tuple(field.name for field in fields(cls)))
        given = {name: value for name, value in engine_args.items() if value is not None}
        dtype = str(given.pop("dtype", "auto")).removeprefix("torch.")
        one_of("dtype", dtype, tuple(_DTYPES))
        return cls(_DTYPES[dtype], **{name: positive_int(name, value) for name, value in given.items()})
