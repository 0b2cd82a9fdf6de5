"""The table of families and meshes in docs/models.md: every cell that says yes is run against the oracle."""

import functools
from pathlib import Path

import pytest

from tests.support.layouts import mesh_of
from tests.support.models import CALLS, FAMILIES, adapter_folder, everywhere, model_folder
from tests.support.ranks import run_ranks
from twinkle_mcore.bridge.architecture import Architecture, read_config
from twinkle_mcore.verify import checks, oracle

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def _read_table():
    section = (Path(__file__).parents[2] / "docs/models.md").read_text().partition("## Families and meshes")[2]
    lines = section.partition("\n## ")[0].splitlines()
    header, _, *rows = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in lines if line.startswith("|"))
    return {row[0]: dict(zip(header[1:], row[1:], strict=True)) for row in rows}


TABLE = _read_table()


def _base(family):
    return model_folder(family, num_hidden_layers=3)


@functools.cache
def _case(family, kind):
    base = _base(family)
    subject = checks.Subject(base, adapter_folder(base, **everywhere(base)) if kind == "lora" else None, CALLS)
    return subject, oracle.reference_outcome(oracle.load_reference(base, subject.adapter), subject.rows)


def _check_all(layout, cases):
    return {
        name: checks.check_exact(subject, subject.build(device_mesh=mesh_of(layout)), exact)
        for name, (subject, exact) in cases.items()
    }


def test_the_table_lists_every_family():
    assert TABLE.keys() == FAMILIES.keys()


@pytest.mark.parametrize("layout", TABLE["llama"])
def test_a_column_of_the_table(layout):
    working = [family for family, row in TABLE.items() if row[layout] == "yes"]
    for family in TABLE.keys() - working:
        with pytest.raises(ValueError, match="has no experts"):
            Architecture.of(read_config(_base(family))).check_mesh(mesh_of(layout))
    cases = {(family, kind): _case(family, kind) for family in working for kind in ("lora", "full")}
    for found in run_ranks(mesh_of(layout).world_size, _check_all, layout, cases):
        assert found.keys() == cases.keys()
        assert not {case: check.worst for case, check in found.items() if not check.passed}
