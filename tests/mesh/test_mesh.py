"""Mesh arithmetic, planning and tile geometry, which need no processes."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.layouts import mesh_of
from twinkle_mcore import DeviceGroup, DeviceMesh, get_device_placement, initialize
from twinkle_mcore.bridge.tiles import Part, Run, tiles_of, whole_box
from twinkle_mcore.engine.planner import Bounds, plan_call
from twinkle_mcore.engine.units import Unit
from twinkle_mcore.runtime.launcher import first_host

seeded = settings(max_examples=100, derandomize=True, deadline=None)


@pytest.mark.parametrize(
    ("sizes", "world"),
    [
        ({"fsdp_size": 4, "dp_size": 2}, 8),
        ({"sp_size": 4, "dp_size": 2}, 8),
        ({"tp_size": 2, "pp_size": 2, "dp_size": 2}, 8),
        ({"ep_size": 2, "fsdp_size": 4}, 4),
        ({"world_size": 12, "dp_size": None, "tp_size": 2, "ulysses_size": 2}, 12),
    ],
)
def test_world_size(sizes, world):
    assert DeviceMesh.from_sizes(**sizes).world_size == world


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"world_size": 4, "tp_size": 2}, "world_size=4"),
        ({"world_size": 6, "dp_size": None, "tp_size": 4}, "one of 1, 2, 3, 6"),
        ({"tp_size": 0}, "tp_size"),
        ({"cp_size": 2, "sp_size": 4}, "must agree"),
        ({"vpp_size": 2}, "pp_size"),
        ({"ep_size": 3, "dp_size": 4}, "ep_size"),
        ({"device_type": "tpu"}, "tpu"),
    ],
)
def test_bad_sizes(sizes, message):
    with pytest.raises(ValueError, match=message):
        DeviceMesh.from_sizes(**sizes)


def test_rank_order_and_slices(monkeypatch):
    mesh = mesh_of("tp2 x cp3 x fsdp2 x dp2 x pp2")
    monkeypatch.setenv("WORLD_SIZE", "48")
    for rank, place in enumerate(itertools.product(range(2), range(2), range(2), range(3), range(2))):
        monkeypatch.setenv("RANK", str(rank))
        assert (mesh.pp_rank, mesh.dp_rank, mesh.fsdp_rank, mesh.cp_rank, mesh.tp_rank) == place
        assert mesh.get_slice(6) == [slice(0, 2), slice(2, 4), slice(4, 5), slice(5, 6)][2 * place[1] + place[2]]


def test_initialize_refuses_what_it_cannot_do():
    with pytest.raises(ValueError, match="NPU"):
        initialize(groups=[DeviceGroup("default", 8, "npu")])
    with pytest.raises(ValueError, match="mode='slurm'"):
        initialize(mode="slurm")
    with pytest.raises(ValueError, match="torchrun --nproc_per_node=2"):
        initialize(global_device_mesh=mesh_of("dp2"))
    assert "ranks [0]" in get_device_placement()


@pytest.mark.parametrize(
    ("hosts", "first"), [("a1", "a1"), ("gpu[03-05,09],big1", "gpu03"), ("r[1-2]n[07,9]", "r1n07")]
)
def test_slurm_host_lists(hosts, first):
    assert first_host(hosts) == first


@seeded
@given(
    lengths=st.lists(st.lists(st.integers(1, 90), max_size=12), min_size=3, max_size=3).filter(any),
    layout=st.sampled_from(["dp3", "dp3 x pp2", "dp3 x pp3 x vpp2"]),
    budget=st.integers(1, 200),
    most=st.none() | st.integers(1, 4),
)
def test_plans_cover_every_sample_within_the_limits(lengths, layout, budget, most):
    mesh, flat, plans = mesh_of(layout), [length for own in lengths for length in own], []
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WORLD_SIZE", "99")
        for rank in range(3):
            patch.setenv("RANK", str(rank))
            plans.append(plan_call([list(map(Unit, own)) for own in lengths], mesh, Bounds(budget, max_samples=most)))
    batches = [
        [plan.assigned[rank][item] for item in items] for rank, plan in enumerate(plans) for items in plan.micro_batches
    ]
    assert sorted(itertools.chain(*batches)) == list(range(len(flat)))
    (count,) = {len(plan.micro_batches) for plan in plans}
    assert mesh.vpp_size == 1 or count % mesh.pp_world_size == 0
    for batch in batches:
        assert len(batch) <= (most or len(flat))
        assert len(batch) == 1 or sum(flat[sample] for sample in batch) <= budget
    busiest = max(sum(flat[sample] for sample in share) for share in plans[0].assigned)
    assert 0.97 * busiest <= sum(flat) / 3 + max(flat)


@seeded
@given(order=st.permutations(range(4)), columns=st.integers(1, 5), cuts=st.lists(st.floats(0, 1), max_size=4))
def test_tiles_of_any_flat_cut_rebuild_the_tensor(order, columns, cuts):
    source = torch.arange(8.0 * (columns + 2)).view(8, -1)
    part = Part(
        "w", source.shape, tuple(Run(2 * block, 2 * index, 2) for index, block in enumerate(order)), first_column=1
    )
    local = torch.cat([source[2 * block : 2 * block + 2, 1:-1] for block in order])
    edges = [0, *sorted(int(cut * local.numel()) for cut in cuts), local.numel()]
    rebuilt = torch.zeros_like(source)
    for start, stop in itertools.pairwise(edges):
        for tile in tiles_of([part], local.shape, local.view(-1)[start:stop], start):
            rebuilt[tile.box.within(whole_box(source.shape))] += tile.values
    assert rebuilt[:, 1:-1].equal(source[:, 1:-1]) and not rebuilt[:, [0, -1]].any()
