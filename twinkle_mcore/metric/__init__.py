"""Metrics: `accumulate` after each call, `calculate` over everything since the last `reset`."""

from twinkle_mcore.metric.base import Accuracy, LossMetric, Metric, TrainMetric
from twinkle_mcore.metric.policy import CompletionRewardMetric, GRPOMetric
from twinkle_mcore.metric.preference import DPOMetric

__all__ = ["Accuracy", "CompletionRewardMetric", "DPOMetric", "GRPOMetric", "LossMetric", "Metric", "TrainMetric"]
METRICS = {name: globals()[name] for name in __all__ if name != "Metric"}
