"""Check a call's inputs and settings, and make its jobs."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from twinkle_mcore.data_format import IGNORE_INDEX, SamplingParams
from twinkle_mcore.engine.samples import read_samples, split_rows
from twinkle_mcore.runtime.files import read_json
from twinkle_mcore.runtime.seeds import derive_seed
from twinkle_mcore.sampler.job import Ending, Job
from twinkle_mcore.template import Template


def end_tokens(folder: Path, config: Any) -> set[int]:
    """Those that the model's generation config names, or else its config."""
    path = folder / "generation_config.json"
    named = read_json(path).get("eos_token_id") if path.is_file() else None
    named = getattr(config, "eos_token_id", None) if named is None else named
    tokens = [] if named is None else named if isinstance(named, list) else [named]
    if not all(isinstance(token, int) for token in tokens):
        raise ValueError(f"eos_token_id in {folder} must be a token id or a list of them, not {named!r}.")
    return set(tokens)


@dataclass(frozen=True)
class Prompts:
    """A call's rows, with those that have the same tokens brought together."""

    rows: list[Mapping[str, Any]]
    places: dict[tuple[int, ...], list[int]]
    params: SamplingParams
    template: Template | None
    stop_tokens: frozenset[int]
    stop_strings: tuple[str, ...]

    def counts(self) -> Counter[int]:
        """How many rows have each prompt, by its hash."""
        return Counter({derive_seed(prompt): len(places) for prompt, places in self.places.items()})

    def jobs(self, adapter: Any, max_length: int, default_seed: int, earlier: Counter[int]) -> list[Job]:
        """In the order of `places`. A completion's seed depends on its prompt and on its number for that prompt.

        `earlier` has the `counts` of the data ranks before this one.
        """
        params, jobs = self.params, []
        for prompt, places in self.places.items():
            room = max_length - len(prompt)
            if room < (params.max_tokens != 0):
                raise ValueError(
                    f"Sample {places[0]} of `inputs` has {len(prompt)} tokens, which leaves no room to sample: the "
                    f"limit is {max_length} (max_model_len, or the size of the cache)."
                )
            limit = room if params.max_tokens is None else min(room, int(params.max_tokens))
            own_seed = derive_seed(default_seed if params.seed is None else int(params.seed), prompt)
            first = earlier[derive_seed(prompt)] * params.num_samples if earlier else 0
            seeds = [derive_seed(own_seed, first + number) for number in range(len(places) * params.num_samples)]
            ending, rows = Ending(limit, self.stop_tokens, self.stop_strings), [self.rows[place] for place in places]
            jobs.append(Job(list(prompt), rows, params, seeds, ending, adapter, self.template))
        return jobs


def read_prompts(inputs: Any, given: Any, template: Template | None, vocab_size: int, ends: set[int]) -> Prompts:
    params, rows = _read_params(given), _encoded(split_rows(inputs), template)
    unlabelled = [{**row, "labels": None} for row in rows]
    samples = read_samples(unlabelled, vocab_size, shifted=True, need_labels=False, ignore_index=IGNORE_INDEX)
    places: dict[tuple[int, ...], list[int]] = {}
    for place, sample in enumerate(samples):
        if len(sample.segment_lengths) > 1:
            raise ValueError(f"Sample {place} of `inputs` is a packed row, but a prompt is one sample.")
        places.setdefault(tuple(sample.input_ids.tolist()), []).append(place)
    tokens, strings = _read_stops(params.stops, template, vocab_size)
    return Prompts(rows, places, params, template, frozenset(tokens | ends), strings)


def _read_params(given: Any) -> SamplingParams:
    if isinstance(given, SamplingParams):
        return replace(given)  # checked again, and safe from later changes
    if given is not None and not isinstance(given, Mapping):
        raise TypeError(f"sampling_params must be a SamplingParams or a dict, not {type(given).__name__}.")
    return SamplingParams(**given or {})


def _encoded(rows: list[Mapping[str, Any]], template: Template | None) -> list[Mapping[str, Any]]:
    chats = [row for row in rows if row.get("input_ids") is None]
    if not chats:
        return rows
    if template is None:
        raise ValueError("This model has no tokenizer, so every input needs `input_ids`.")
    features = template.batch_encode(chats, add_generation_prompt=True)
    if len(features) != len(chats):
        raise ValueError("The template split or dropped a chat, but each input needs exactly one prompt.")
    remaining = iter(features)
    return [next(remaining) if row.get("input_ids") is None else row for row in rows]


def _read_stops(stops: Sequence[Any], template: Template | None, vocab_size: int) -> tuple[set[int], tuple[str, ...]]:
    tokens, strings = (
        {int(stop) for stop in stops if not isinstance(stop, str)},
        [s for s in stops if isinstance(s, str)],
    )
    if max(tokens, default=0) >= vocab_size:
        raise ValueError(f"stop holds {max(tokens)}, outside the model's vocabulary of {vocab_size}.")
    if template is None:
        if strings:
            raise ValueError("This model has no tokenizer, so `stop` takes only token ids.")
        return tokens, ()
    tokenizer = template.tokenizer
    # A special token has no text in a completion, so it is matched by its id.
    added = tokenizer.added_tokens_decoder.items() if strings else ()
    tokens |= {index for index, token in added if token.special and token.content in strings}
    ends = {tokenizer.eos_token_id, *getattr(template, "stop_token_ids", ())}
    return tokens | (ends - {None}), tuple(strings)
