"""How far the policy has moved, and what its completions earn."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from twinkle_mcore.data_format import IGNORE_INDEX
from twinkle_mcore.loss.alignment import PerSample, layouts_of, numbers_by_label
from twinkle_mcore.loss.policy import POLICY_KEYWORDS, GRPOLoss, kl_estimate, probability_ratio
from twinkle_mcore.metric.means import MeanMetric

_HOST = torch.device("cpu")


class GRPOMetric(MeanMetric):
    """Means over the labels, of whatever the call's keywords allow. The clip range defaults to that of the loss."""

    def __init__(
        self, epsilon: float | None = None, epsilon_high: float | None = None, ignore_index: int = IGNORE_INDEX
    ) -> None:
        clips = {"epsilon": epsilon, "epsilon_high": epsilon_high}
        given: dict[str, Any] = {name: value for name, value in clips.items() if value is not None}
        self._clip_range, self.ignore_index = GRPOLoss(**given).clip_range if given else None, ignore_index
        super().__init__()

    def reset(self) -> None:
        super().reset()
        self._largest_gap: list[float] = []

    def accumulate(self, inputs: Sequence[Mapping[str, Any]], outputs: Mapping[str, Any], **call: Any) -> None:
        loss = own if isinstance(own := call.get("loss_function"), GRPOLoss) else GRPOLoss()
        layouts = call.get("layouts") or layouts_of(inputs, self.ignore_index)
        if not any(layout.labels for layout in layouts):
            return
        given = {name: call[name] for name in POLICY_KEYWORDS if call.get(name) is not None}
        values = {
            name: PerSample.end_to_end(numbers_by_label(name, entries, layouts, finite=False)).whole(_HOST)
            for name, entries in (given | {"logps": outputs["logps"]}).items()
        }
        logps = values["logps"]
        self.add({"policy/logp": logps})
        if "ref_logps" in values:
            self.add({"policy/ref_kl": kl_estimate(values["ref_logps"] - logps)})
        if "old_logps" in values:
            self._add_movement(loss, logps - values["old_logps"], values, [layout.labels for layout in layouts])
        if "sampler_logps" in values:
            self._add_gap(values.get("old_logps", logps) - values["sampler_logps"], loss.importance_cap)
        elif "old_logps" in values:
            self._add_gap(logps - values["old_logps"], None)

    def _add_movement(self, loss: GRPOLoss, moved: Tensor, values: Mapping[str, Tensor], counts: list[int]) -> None:
        ratio = torch.cat([loss.ratio(own[None], torch.tensor([len(own)]))[0] for own in moved.split(counts)])
        self.add({"policy/ratio": ratio, "policy/old_kl": kl_estimate(moved)})
        if (advantages := values.get("advantages")) is not None:
            low, high = self._clip_range or loss.clip_range
            self.add({"policy/clipped": ((ratio < low) & (advantages < 0)) | ((ratio > high) & (advantages > 0))})

    def _add_gap(self, gap: Tensor, cap: float | None) -> None:
        self.add({"sampler/logp_gap": gap.abs()})
        self._largest_gap = [max([float(gap.abs().max()), *self._largest_gap])]
        if cap:
            self.add({"sampler/truncated": probability_ratio(gap) > cap})

    def calculate(self) -> dict[str, float]:
        largest = self.gather_results(self._largest_gap)
        return super().calculate() | ({"sampler/logp_gap_max": max(largest)} if largest else {})


class CompletionRewardMetric(MeanMetric):
    """The training loop feeds it, as no model call has rewards. Times are in seconds."""

    def accumulate(
        self,
        inputs: Sequence[Mapping[str, Any]] | None = None,
        outputs: Mapping[str, Any] | None = None,
        *,
        rewards: Mapping[str, Sequence[float]] | None = None,
        completion_lengths: Sequence[int] | None = None,
        generate_time: float | None = None,
        weight_sync_time: float | None = None,
        **call: Any,
    ) -> None:
        if "loss_function" in call:  # a model's call, whose `rewards` would be a keyword of its loss
            return
        if call:
            raise TypeError(f"CompletionRewardMetric.accumulate takes no {', '.join(sorted(call))}.")
        if rewards is not None and not isinstance(rewards, Mapping):
            raise TypeError("`rewards` must be a dict from a reward's name to its values.")
        named: dict[str, Any] = {f"{name}_reward": values for name, values in (rewards or {}).items()}
        named |= {"completion_length": completion_lengths}
        named |= {"generate_time": generate_time, "weight_sync_time": weight_sync_time}
        self.add({f"train/{name}": values for name, values in named.items() if values is not None})

    def calculate(self) -> dict[str, float]:
        moments = self.moments()
        deviations = {f"{name}_std": spread for name, (_, spread) in moments.items() if name.endswith("_reward")}
        return {name: mean for name, (mean, _) in moments.items()} | deviations
