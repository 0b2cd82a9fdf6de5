"""A teacher on another group, as a student's workers see it."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np

from twinkle_mcore.layers.head import Projection
from twinkle_mcore.model.policy import POLICIES
from twinkle_mcore.model.teaching import Lesson
from twinkle_mcore.ray_mode import worker
from twinkle_mcore.ray_mode.shares import Rows, Shares, run_by_data_rank
from twinkle_mcore.ray_mode.team import Team
from twinkle_mcore.runtime import launcher, session
from twinkle_mcore.runtime.device import select_device
from twinkle_mcore.runtime.groups import host_world, on_first_rank
from twinkle_mcore.runtime.mesh import DeviceMesh
from twinkle_mcore.runtime.messages import exchange_values, gather_values


def model_on_worker(team: Team, key: str, mesh: DeviceMesh) -> Any:
    """What a model's handle becomes when it is sent to a worker."""
    return worker.OBJECTS[key] if key in worker.OBJECTS else RemoteTeacher(team, key, mesh)


class RemoteTeacher:
    """Its methods are collective over the student's ranks, the first of which talks to the teacher's."""

    def __init__(self, team: Team, key: str, mesh: DeviceMesh) -> None:
        self._team, self._key, self._mesh = team, key, mesh
        self.device_mesh = DeviceMesh(dp_world_size=launcher.world_size())  # each rank passes rows of its own
        self._head: Projection | None = None
        self._head_version: object = None

    def get_vocabulary(self) -> dict[str, int]:
        return on_first_rank(lambda: self._team.run(_vocabulary, self._key))

    def teach(self, *, inputs: Rows, temperature: float = 1.0) -> Lesson:
        world = host_world()
        by_rank = gather_values(inputs, world)
        outgoing: list[list[np.ndarray]] = [[] for _ in by_rank]

        def ask() -> tuple[object, Projection | None]:
            rows = [row for own in by_rank for row in own]
            shares = Shares.of(rows, self._mesh.data_world_size).slices
            calls = [(self._key, rows[own], temperature, self._head_version) for own in shares]
            answers = run_by_data_rank(self._team, self._mesh, _teach, calls)
            states = (own for answer in answers for own in answer[0])
            outgoing[:] = [list(islice(states, len(own))) for own in by_rank]
            return answers[0][1:]

        self._head_version, head = on_first_rank(ask)
        if head is not None:
            self._head = head._replace(weight=head.weight.to(select_device(session.default_device_type())))
        assert self._head is not None
        return Lesson((exchange_values(outgoing, world) if world.size() > 1 else outgoing)[0], self._head)


def _vocabulary(key: str) -> dict[str, int]:
    return worker.find(key).get_vocabulary()


def _teach(
    key: str, rows: Rows, temperature: float, known_version: object
) -> tuple[Sequence[np.ndarray], object, Projection | None]:
    """The head is large, so it is sent only when it has changed."""
    model = worker.find(key)
    states, head = model.teach(inputs=rows, temperature=temperature)
    version = temperature, [(slot.name, slot.version) for slot in POLICIES[model].slots]
    is_wanted = launcher.is_master() and version != known_version
    return states, version, head._replace(weight=head.weight.detach().cpu()) if is_wanted else None
