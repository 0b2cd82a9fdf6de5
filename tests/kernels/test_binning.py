import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.kernels.accuracy import seeded
from twinkle_kernels.binning import balance_bins, pack_bins

many_examples = settings(seeded, max_examples=150)
LENGTHS = st.lists(st.integers(0, 40), max_size=30)
MAX_ITEMS = st.none() | st.integers(1, 6)


def longest_first(lengths):
    return sorted(range(len(lengths)), key=lambda item: -lengths[item])


def load(items, lengths):
    return sum(lengths[item] for item in items)


@many_examples
@given(LENGTHS, st.integers(1, 50), MAX_ITEMS)
def test_pack_bins_is_best_fit_decreasing(lengths, capacity, max_items):
    bins = []
    for item in longest_first(lengths):
        fitting = [items for items in bins if load([*items, item], lengths) <= capacity and len(items) != max_items]
        if fitting:
            max(fitting, key=lambda items: load(items, lengths)).append(item)
        else:
            bins.append([item])
    assert pack_bins(lengths, capacity, max_items) == [sorted(items) for items in bins]


@many_examples
@given(LENGTHS, st.integers(1, 8), MAX_ITEMS)
def test_balance_bins_fills_the_lightest(lengths, count, max_items):
    if max_items and len(lengths) > count * max_items:
        with pytest.raises(ValueError, match="do not fit"):
            balance_bins(lengths, count, max_items)
        return
    bins = [[] for _ in range(count)]
    for item in longest_first(lengths):
        min((items for items in bins if len(items) != max_items), key=lambda items: load(items, lengths)).append(item)
    assert balance_bins(lengths, count, max_items) == [sorted(items) for items in bins]


@pytest.mark.parametrize("function", [pack_bins, balance_bins])
@pytest.mark.parametrize("arguments", [([-1], 2), ([1], 0), ([1], 2, 0)])
def test_bad_arguments(function, arguments):
    with pytest.raises(ValueError, match="must"):
        function(*arguments)


def test_does_not_import_torch():
    code = f"import sys; sys.path = {sys.path}; import twinkle_kernels.binning; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
