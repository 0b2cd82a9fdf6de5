"""Pairs with a common prompt, and values to go with them."""

import random

import torch
from torch.nn.utils.rnn import pad_sequence


def pairs_of(label_counts, vocab_size=211, seed=0):
    generator, rows = random.Random(seed), []
    for counts in label_counts:
        prompt = [generator.randrange(vocab_size) for _ in range(generator.randint(2, 40))]
        for count in counts:
            answer = [generator.randrange(vocab_size) for _ in range(count)]
            rows.append({"input_ids": prompt + answer, "labels": [-100] * (len(prompt) - 1) + answer + [-100]})
    return rows


def padded(values, fill=0):
    return pad_sequence([torch.as_tensor(own) for own in values], batch_first=True, padding_value=fill)


def padded_inputs(rows):
    return {
        "input_ids": padded([row["input_ids"] for row in rows]),
        "labels": padded([row["labels"] for row in rows], -100),
        "attention_mask": padded([[1] * len(row["labels"]) for row in rows]),
    }


def mean_of(result):
    return result["loss"] / (result["num_tokens"] or 1)


def noise(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))
