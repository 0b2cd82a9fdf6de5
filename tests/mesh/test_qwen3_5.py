"""Qwen3.5 on the meshes that cut its heads and its samples in ways of their own."""

import pytest

from tests.support.layouts import mesh_of
from tests.support.models import CALLS, VOCAB, adapter_folder, expected, model_folder
from tests.support.ranks import Job, run_ranks
from twinkle_mcore.bridge.architecture import Architecture, read_config
from twinkle_mcore.cli import main
from twinkle_mcore.verify import checks, fixtures

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# The long sample lies on every CP rank, and the call of one short sample is mostly filler.
LONG_CALLS = [fixtures.random_rows([90, 2, 20], VOCAB), CALLS[1][1:]]


def _check(layout, cases, folder):
    found = []
    for index, (subject, exact) in enumerate(cases):
        model = subject.build(device_mesh=mesh_of(layout), recompute_granularity=("selective", "full")[index])
        found += [checks.check_exact(subject, model, exact), checks.check_export(subject, model, folder / str(index))]
    return found


@pytest.mark.parametrize(
    "layout",
    [
        "cp3",  # the key heads do not divide between the ranks
        "tp4",  # two ranks share a KV head, and split its queries' gates
        "tp2+sp x cp2",
    ],
)
def test_gradients_and_exports_equal_the_oracles(layout, tmp_path):
    base = model_folder("qwen3_5_text")
    subjects = [checks.Subject(base, adapter, LONG_CALLS) for adapter in (adapter_folder(base), None)]
    cases = [(subject, expected(base, subject.adapter, subject.rows)) for subject in subjects]
    for found in run_ranks(mesh_of(layout).world_size, _check, layout, cases, tmp_path):
        assert len(found) == 4 and not [check for check in found if not check.passed]


def test_verify_takes_a_multimodal_checkpoint(tmp_path):
    arguments = ["verify", "--model", str(model_folder("qwen3_5_moe")), "--tp", "2", "--workdir", str(tmp_path)]
    first, second = Job(2, main, arguments).wait()
    assert first.status == second.status == 0 and "All checks passed" in first.output, first.output


def test_tp_must_divide_the_key_heads():
    with pytest.raises(ValueError, match=r"4 gated delta key heads.*Sizes that work: 1, 2, 4\."):
        Architecture.of(read_config(model_folder("qwen3_5_text"))).check_mesh(mesh_of("tp8"))
