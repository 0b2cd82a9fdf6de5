"""Carry a teacher's last hidden state at each label from its head to a student's."""

from dataclasses import replace

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from twinkle_mcore.engine.batch import PackedBatch, to_device
from twinkle_mcore.engine.loss_inputs import label_slots
from twinkle_mcore.engine.scoring import placed
from twinkle_mcore.layers.head import HeadOptions


def _own_labels(batch: PackedBatch) -> Tensor:
    """The numbers of this CP rank's labels among all of the micro-batch's."""
    return torch.searchsorted(label_slots(batch.samples, batch.label_slots.device), batch.label_slots)


def states_by_sample(batch: PackedBatch, states: Tensor, cp_group: dist.ProcessGroup) -> list[np.ndarray]:
    """On the host at once, or they would pile up on the device."""
    counts = [len(sample.targets) for sample in batch.samples]
    whole = placed(states, _own_labels(batch), sum(counts), cp_group) if any(counts) else states
    return [own.numpy() for own in whole.cpu().float().split(counts)] if counts else []


def with_teacher_states(options: HeadOptions, batch: PackedBatch) -> HeadOptions:
    if options.teacher is None or not len(batch.targets):
        return options
    weight = options.teacher.head.weight
    by_sample = [sample.teacher_states for sample in batch.samples if sample.teacher_states is not None]
    states = to_device(np.concatenate(by_sample), weight.device).index_select(0, _own_labels(batch))
    return replace(options, teacher=options.teacher._replace(states=states.to(weight.dtype)))
