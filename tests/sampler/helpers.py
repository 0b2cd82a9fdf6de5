"""Prompts, and the comparisons that the sampler's tests share."""

import random

import torch

from tests.support.models import VOCAB
from twinkle_mcore.data_format import IGNORE_INDEX

FP32 = {"dtype": "float32"}


def prompts(*lengths, seed=0):
    generator = random.Random(seed)
    return [{"input_ids": [generator.randrange(3, VOCAB) for _ in range(length)]} for length in lengths]


def sequences(responses):
    return [sequence for response in responses for sequence in response.sequences]


def tokens(responses):
    return [sequence.tokens for sequence in sequences(responses)]


def ratio_error(model, responses, temperature=0.7, **options):
    """How far from 1 the trainer's probability of a sampled token is, over the sampler's."""
    sampled = sequences(responses)
    rows = [sequence.new_input_feature for sequence in sampled]
    logps = model.forward_only(inputs=rows, temperature=temperature, labels_shifted=True, **options)["logps"]
    new = torch.cat([own[torch.tensor(row["labels"]) != IGNORE_INDEX] for own, row in zip(logps, rows, strict=True)])
    old = torch.tensor([pairs[0][1] for sequence in sampled for pairs in sequence.logprobs])
    return float(((new - old).exp() - 1).abs().max())


def train_on(model, responses):
    """One step that is large enough to show in every probability."""
    model.forward_backward(inputs=[own.new_input_feature for own in sequences(responses)], labels_shifted=True)
    model.clip_grad_and_step(optim_params={"lr": 1e-2})
