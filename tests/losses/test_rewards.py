"""Rewards, the advantages made from them, and their metric."""

import math
import statistics

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from twinkle_mcore.advantage import GRPOAdvantage, RLOOAdvantage, in_varied_groups
from twinkle_mcore.data_format import SampledSequence, SampleResponse
from twinkle_mcore.metric import CompletionRewardMetric
from twinkle_mcore.reward import GSM8KAccuracyReward, GSM8KFormatReward


def answered(content, truth="1200"):
    turns = [("assistant", r"\boxed{1200}"), ("user", r"Again, as \boxed{1200}."), ("assistant", content)]
    return {"messages": [{"role": r, "content": text} for r, text in turns], "user_data": [["ground_truth", truth]]}


@pytest.mark.parametrize(
    ("content", "truth", "scores"),
    [
        (r"\boxed{7}, no: \boxed{ 1,200 } #### 7", "1200", (1, 1)),
        ("#### 7\n#### 1 200.000001.", "1200", (1, 1)),
        ("#### -3", "First 5 - 8 = -3\n#### -3", (1, 1)),
        ("#### 1200.1", "1200", (0, 1)),
        (r"\boxed{\frac{1}{2}} and \boxed{3", r"\frac{1}{2}", (1, 1)),
        (r"\boxed{1200}" + "." * 500, "1200", (0, 1)),
        ([{"type": "text", "text": "#### 12"}, {"type": "text", "text": "00"}], "1200", (1, 1)),
        (r"1200, in \boxed{} or after ####", "1200", (0, 0)),
        pytest.param("\\boxed{" * 20_000, "1200", (0, 0), id="unclosed"),
        (None, "1200", (0, 0)),
    ],
)
def test_gsm8k_rewards(content, truth, scores):
    rows = [answered(content, truth)]
    assert (*GSM8KAccuracyReward()(rows), *GSM8KFormatReward()(rows)) == scores


def test_responses_and_ground_truths():
    sequences = [SampledSequence("stop", [1], new_input_feature=answered(text)) for text in ("#### 1200", "#### 5")]
    reward, responses = GSM8KAccuracyReward(), [SampleResponse(sequences)] * 2
    assert reward(responses) == [1, 0, 1, 0]
    assert reward(responses, [5, answered("", "1200")]) == [0, 1, 1, 0]
    with pytest.raises(ValueError, match="1 ground_truths for 2"):
        reward(responses, [5])
    with pytest.raises(ValueError, match="no `ground_truth`"):
        reward([answered("#### 5") | {"user_data": None}])


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(st.lists(st.lists(st.sampled_from([0.1, 0.7, 3]), min_size=3, max_size=3), min_size=1, max_size=4))
def test_advantages_follow_their_definitions(groups):
    rewards = [reward for group in groups for reward in group]
    for scale in ("group", "batch", "none"):
        grpo, rloo = [], []
        for group in groups:
            divisor = 1 if scale == "none" else statistics.stdev(group if scale == "group" else rewards) + 1e-8
            grpo += [(reward - statistics.mean(group)) / divisor for reward in group]
            rloo += [(group[i] - statistics.mean(group[:i] + group[i + 1 :])) / divisor for i in range(3)]
        assert GRPOAdvantage()(rewards, 3, scale).tolist() == pytest.approx(grpo, abs=1e-6)
        assert RLOOAdvantage()(rewards, 3, scale).tolist() == pytest.approx(rloo, abs=1e-6)
    assert in_varied_groups(rewards, 3) == [i for i in range(len(rewards)) if len(set(groups[i // 3])) > 1]


def test_one_generation_rows_of_rewards_and_no_rewards():
    advantage, rewards = GRPOAdvantage(), torch.tensor([[1, 0], [2, 1], [5, 0]])
    assert advantage(rewards).tolist() == [1, 3, 5]
    assert advantage(rewards, scale="none").tolist() == [-2, 0, 2]
    assert advantage(rewards, scale="batch").tolist() == [-1, 0, 1]
    assert advantage([4], scale="batch").tolist() == [0]
    assert advantage([], 2, "batch").tolist() == in_varied_groups([], 2) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 2, 3], 2), "do not divide"),
        (([1, 2], 1), "at least 2"),
        (([1, math.nan], 2), "sample 1 is not finite"),
        (([1, None], 2), "must hold a number"),
        (([1, 2], 2, "std"), "scale"),
    ],
)
def test_bad_rewards(arguments, message):
    with pytest.raises(ValueError, match=message):
        RLOOAdvantage()(*arguments)


def test_the_reward_metric():
    metric = CompletionRewardMetric()
    metric.accumulate(rewards={"total": [1, 3]}, completion_lengths=[4, 6], generate_time=2.0)
    metric.accumulate(rewards={"total": [5]}, completion_lengths=[11], generate_time=1.0, weight_sync_time=0.5)
    wanted = {"total_reward": 3, "total_reward_std": 2, "completion_length": 7}
    wanted |= {"generate_time": 1.5, "weight_sync_time": 0.5}
    assert metric.calculate() == {f"train/{name}": value for name, value in wanted.items()}
    metric.reset()
    assert metric.calculate() == {}
    with pytest.raises(TypeError, match="takes no reward"):
        metric.accumulate(reward={"total": [1]})
