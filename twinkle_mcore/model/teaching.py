"""A teacher and a student in one job, each on a mesh of its own."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F

from twinkle_mcore.bridge.backbone import Backbone
from twinkle_mcore.engine.loss_inputs import token_fields
from twinkle_mcore.engine.samples import Sample
from twinkle_mcore.layers.head import HeadCopy, Projection, Teacher
from twinkle_mcore.loss import GKDLoss
from twinkle_mcore.runtime.mesh import DeviceMesh
from twinkle_mcore.runtime.messages import exchange_values, gather_values

# Models of one family may give a few reserved ids other names.
_MOST_RENAMED_TOKENS = 0.01


class Lesson(NamedTuple):
    """All that a teacher's logits are made from."""

    states: list[np.ndarray]  # [labels, hidden] for each sample passed
    head: Projection  # whole


def whole_head(copy: HeadCopy, backbone: Backbone, temperature: float) -> Projection:
    """Collective: from the last stage's TP shards to every rank."""
    groups, config = backbone.groups, backbone.config
    weight, vocab_size, shards = copy.weight, backbone.architecture.config.vocab_size, groups.tp.size()
    if weight is None or shards > 1:
        rows = -(-vocab_size // shards) * shards
        weight = torch.empty(rows, config.hidden_size, dtype=backbone.dtype, device=backbone.device)
        if copy.weight is not None:
            dist.all_gather(list(weight.chunk(shards)), copy.weight, group=groups.tp)
    if groups.pp.size() > 1:
        dist.broadcast(weight, group=groups.pp, group_src=groups.pp.size() - 1)
    return Projection.of(weight, config, temperature)


def consult_teacher(
    loss: GKDLoss, samples: Sequence[Sample], student: Backbone, temperature: float
) -> tuple[list[Sample], Teacher | None]:
    """Collective. The samples with the teacher's states, and on the last stage this rank's share of its head."""
    rows, mesh, theirs = [token_fields(sample) for sample in samples], student.mesh, loss.teacher.device_mesh
    try:
        if all(mesh.data_rank_of(rank) == theirs.data_rank_of(rank) for rank in range(mesh.world_size)):
            states, head = loss.teacher.teach(inputs=rows, temperature=temperature)
        else:
            states, head = _across_meshes(loss.teacher, rows, student, temperature)
    except ValueError as error:
        raise ValueError(f"In the teacher: {error}") from error
    taught = [replace(sample, teacher_states=own) for sample, own in zip(samples, states, strict=True)]
    if mesh.pp_rank < mesh.pp_world_size - 1:
        return taught, None
    weight = head.weight.to(student.device)
    if (shards := mesh.tp_world_size) > 1:
        size = -(-len(weight) // shards)
        weight = weight[mesh.tp_rank * size :][:size]
        weight = F.pad(weight, (0, 0, 0, size - len(weight)))
    return taught, Teacher(head._replace(weight=weight), loss.divergence, loss.chunk_size)


def _across_meshes(teacher: Any, rows: list[dict[str, Any]], student: Backbone, temperature: float) -> Lesson:
    """The teacher's data ranks share out the whole call, and each state goes to the ranks that passed its sample."""
    mesh, theirs, world = student.mesh, teacher.device_mesh, student.groups.host_world
    by_rank = gather_values(rows, student.groups.host_data)
    homes = [home for home, own in enumerate(by_rank) for _ in own]
    share = theirs.get_slice(len(homes))
    states, head = teacher.teach(inputs=[row for own in by_rank for row in own][share], temperature=temperature)
    by_home: dict[int, list[tuple[int, np.ndarray]]] = {}
    for number, own in enumerate(states, share.start):
        by_home.setdefault(homes[number], []).append((number, own))
    outgoing: list[Any] = [[] for _ in range(mesh.world_size)]
    for rank in _served_ranks(theirs, world.rank()):
        outgoing[rank] = by_home.get(mesh.data_rank_of(rank), [])
    arrived = dict(item for parcel in exchange_values(outgoing, world) for item in parcel)
    return Lesson([arrived[number] for number in sorted(arrived)], head)


def _served_ranks(mesh: DeviceMesh, sender: int) -> range:
    """The ranks of one copy of a model have the same results, so they divide the receivers between them."""
    peers = [rank for rank in range(mesh.world_size) if mesh.data_rank_of(rank) == mesh.data_rank]
    return range(peers.index(sender), mesh.world_size, len(peers))


def check_same_tokens(student: Mapping[str, int], teacher: Mapping[str, int]) -> None:
    theirs = {number: token for token, number in teacher.items()}
    differs = [theirs[number] != token for token, number in student.items() if number in theirs]
    if sum(differs) > _MOST_RENAMED_TOKENS * len(differs):
        raise ValueError(
            f"The teacher has another tokenizer: {sum(differs)} of the {len(differs)} ids that both models have "
            "stand for other tokens, so their logits cannot be compared."
        )
