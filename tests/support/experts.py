"""The oracle of the auxiliary loss."""

import functools

import torch

from tests.support.models import CALLS, ROWS, VOCAB, adapter_folder, everywhere, model_folder
from twinkle_mcore.verify import checks, fixtures, oracle

COEFFICIENT = 0.7


@functools.cache
def subject_of(family, kind):
    base = model_folder(family)
    return checks.Subject(base, adapter_folder(base, **everywhere(base)) if kind == "lora" else None, CALLS)


@functools.cache
def balanced_reference(family, kind, branching=False):
    """The outcome with the auxiliary loss, that loss, and each expert's tokens, from Hugging Face's routers."""
    subject, rows = subject_of(family, kind), fixtures.branching_rows(VOCAB) if branching else ROWS
    reference, routed = oracle.load_reference(subject.base, subject.adapter), []
    for module in reference.modules():
        if type(module).__name__.endswith("Router"):
            module.register_forward_hook(lambda _module, _inputs, outputs: routed.append(outputs))
    labels = [sum(label >= 0 for label in row["labels"]) for row in rows]
    logps, total, loads = [], 0.0, 0
    for row, count in zip(rows, labels, strict=True):
        routed.clear()
        logps.append(oracle.row_logps(reference, row))
        terms, counts = [], []
        for outputs in routed:
            chosen = next(values for values in outputs if not values.is_floating_point())
            logits = max(outputs, key=torch.Tensor.numel)
            scores = logits.sigmoid() if family == "deepseek_v3" else logits.softmax(1)
            counts.append(chosen.flatten().bincount(minlength=logits.shape[1]))
            shares = (scores / scores.sum(1, keepdim=True)).mean(0)
            terms.append(logits.shape[1] * (counts[-1] / len(logits) * shares).sum())
        auxiliary = torch.stack(terms).mean() * count / sum(labels)
        (COEFFICIENT * auxiliary - logps[-1].sum() / sum(labels)).backward()
        total, loads = total + auxiliary.item(), loads + torch.stack(counts)
    gradients = {name: tensor.grad for name, tensor in oracle.trained_tensors(reference).items()}
    return oracle.Outcome([own.detach() for own in logps], gradients), total, loads
