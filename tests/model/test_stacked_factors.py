"""The gradients of factors that are stacked for all layers at once."""

import pytest

from tests.support.models import adapter_folder, assert_matches_oracle, model_folder
from twinkle_mcore.engine import stacked_factors


@pytest.mark.parametrize("most_waiting", [700, 2**24])
def test_unequal_and_zero_scales_added_early_or_late(most_waiting, monkeypatch):
    monkeypatch.setattr(stacked_factors, "_MOST_WAITING_ELEMENTS", most_waiting)
    model = model_folder("qwen3")
    adapter = adapter_folder(model, alpha_pattern={"q_proj": 0, "o_proj": 0, "up_proj": 11}, rank_pattern={"v_proj": 2})
    assert_matches_oracle(model, adapter, token_budget=64)
