"""What a rank does to set itself up must not grow with the job."""

import pytest
import torch
import torch.distributed as dist

from benchmarks.scale import LLAMA3_70B, QWEN3_30B_A3B, Case, measure
from tests.support.layouts import mesh_of
from tests.support.ranks import run_ranks
from twinkle_mcore.runtime import launcher
from twinkle_mcore.runtime.groups import MeshGroups, join_job
from twinkle_mcore.runtime.messages import gather_values

CPU = torch.device("cpu")


def _simulate(case):
    return list(measure(case, [32, 512]))


@pytest.mark.parametrize(
    "case",
    [
        Case(LLAMA3_70B | {"num_hidden_layers": 1}, {"tp_size": 2, "fsdp_size": 8}),
        Case(QWEN3_30B_A3B | {"num_hidden_layers": 3, "num_experts": 8}, {"tp_size": 2, "pp_size": 2, "ep_size": 8}),
    ],
    ids=["llama", "qwen3_moe"],
)
def test_a_rank_of_512_makes_and_reads_what_a_rank_of_32_does(case):
    (reports,) = run_ranks(1, _simulate, case)
    for small, large in zip(reports[:2], reports[2:], strict=True):
        assert large.groups_created == large.groups_joined <= 16
        assert (large.tiles_read, large.weights_read) == (small.tiles_read, small.weights_read)
        assert 0 < large.weights_read < large.model_weights / 2


def _meet(users_own_group):
    join_job(CPU)
    if users_own_group:
        dist.new_group([0, 1])
    earlier, rank = dist.get_pg_count(), launcher.rank()
    groups = MeshGroups(mesh_of("pp3"), CPU)
    ends = groups.first_and_last_stage and gather_values(rank, groups.first_and_last_stage)
    for length in (0, 229, 230, 231, 232, 233, 234, 5000):  # on both sides of what travels in one round
        assert gather_values(b"x" * length * (rank == 1), groups.pp) == [b"", b"x" * length, b""]
    return ends, dist.get_pg_count() - earlier


@pytest.mark.parametrize(("users_own_group", "created"), [(False, 4), (True, 7)])
def test_groups_meet_whatever_groups_the_user_has_made(users_own_group, created):
    assert run_ranks(3, _meet, users_own_group) == [([0, 2], created), (None, created), ([0, 2], created)]
