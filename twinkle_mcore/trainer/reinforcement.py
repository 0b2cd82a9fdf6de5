"""GRPO as a task for the loop: sample completions, reward them, and take one step on them."""

import heapq
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from twinkle_mcore.advantage import GRPOAdvantage, in_varied_groups
from twinkle_mcore.data_format import SampledSequence, SampleResponse, SamplingParams
from twinkle_mcore.dataloader import DataLoader
from twinkle_mcore.loss import BNPOLoss, DRGRPOLoss, GRPOLoss
from twinkle_mcore.model import TwinkleModel
from twinkle_mcore.reward.base import rows_of
from twinkle_mcore.runtime import launcher
from twinkle_mcore.runtime.groups import host_world
from twinkle_mcore.runtime.log import get_logger
from twinkle_mcore.runtime.messages import together_sharing, value_from
from twinkle_mcore.runtime.seeds import derive_seed
from twinkle_mcore.runtime.watchdog import watched
from twinkle_mcore.sampler import Sampler
from twinkle_mcore.trainer.reference import Reference
from twinkle_mcore.trainer.rewards import RewardFunction, score
from twinkle_mcore.trainer.task import Task


class Outcome(NamedTuple):
    """Of one completion."""

    rewards: tuple[float, ...]
    length: int
    is_cut: bool


class Reinforcement(Task):
    logged: ClassVar = {"policy/ref_kl": "kl", "policy/logp": "logp", "sampler/logp_gap": "logp_gap"}
    advice_if_all_skipped = "The completions of a prompt must earn different rewards: see reward_std in metrics.jsonl."

    def __init__(
        self,
        model: TwinkleModel,
        held_out: DataLoader | None,
        reference: Callable[[], Reference],
        sampler: Sampler,
        sampling: SamplingParams,
        rewards: Mapping[str, RewardFunction],
        *,
        loss_type: str,
        beta: float,
    ) -> None:
        assert sampling.max_tokens is not None
        self._model, self._held_out, self._rewards = model, held_out, rewards
        self._sampler, self._sampling, self._longest = sampler, sampling, sampling.max_tokens
        self._reference = reference() if beta else None
        sampler.wake_up()  # so that the memory trial meets any copy of the model that it keeps
        self._scale = "none" if loss_type == "dr_grpo" else "group"
        losses = {"grpo": GRPOLoss(beta=beta), "bnpo": BNPOLoss(beta=beta)}
        model.set_loss((losses | {"dr_grpo": DRGRPOLoss(self._longest, beta=beta)})[loss_type])

    def heaviest_lengths(self, loader: DataLoader) -> list[int]:
        prompts = heapq.nlargest(loader.batch_size, loader.dataset.lengths().tolist())
        return [length + self._longest for length in prompts] * self._sampling.num_samples

    def add_gradients(self, batch: Any, step: int) -> dict[str, float]:
        size, started = self._sampling.num_samples, time.perf_counter()
        responses = self._sampler.sample(batch, replace(self._sampling, seed=derive_seed(self._sampling.seed, step)))
        seconds = value_from(0, time.perf_counter() - started, host_world())
        own, every = self._judge(responses)
        varied = len(in_varied_groups(_totals(every), size)) / len(every)
        results = self._summary(every) | {"varied_groups": varied, "sampling_seconds": seconds}
        if not (varied or self._reference):
            get_logger().info("In step %d, the completions of each prompt all earned the same.", step)
            return {"loss": math.nan, **results}
        # A group with equal rewards has no gradient but that of the KL penalty.
        kept = list(range(len(own))) if self._reference else in_varied_groups(_totals(own), size)
        sequences = [sequence for response in responses for sequence in response.sequences]
        advantages = GRPOAdvantage()(_totals(own), size, self._scale)[kept].tolist() if kept else []
        return {"loss": self._learn([sequences[index] for index in kept], advantages), **results}

    def evaluate(self) -> dict[str, float]:
        """One completion of each prompt, from the same seed every time. The loss is the mean reward, negated."""
        sampling = replace(self._sampling, num_samples=1)
        batches = (self._judge(self._sampler.sample(batch, sampling))[1] for batch in self._held_out or ())
        summary = self._summary([outcome for outcomes in batches for outcome in outcomes])
        return {"loss": 0.0 - summary["reward"], **summary}

    def _learn(self, sequences: Sequence[SampledSequence], advantages: list[float]) -> float:
        rows, temperature = [sequence.new_input_feature for sequence in sequences], self._sampling.temperature
        keywords: dict[str, Any] = {"ref_logps": self._reference.logps(rows, temperature)} if self._reference else {}
        keywords |= {"advantages": advantages, "sampler_logps": [sequence.token_logprobs for sequence in sequences]}
        output = self._model.forward_backward(inputs=rows, temperature=temperature, labels_shifted=True, **keywords)
        return output["loss"]

    @watched()
    def _judge(self, responses: Sequence[SampleResponse]) -> tuple[list[Outcome], list[Outcome]]:
        """This data rank's outcomes, and everyone's. One rank judges for each, as a reward need not repeat itself."""
        mesh = self._model.device_mesh
        judge = next(rank for rank in range(mesh.world_size) if mesh.data_rank_of(rank) == mesh.data_rank)
        judged = responses if launcher.rank() == judge else []
        _, by_rank = together_sharing("rewarding", host_world(), lambda: self._outcomes(judged), lambda own: own)
        return by_rank[judge], [outcome for outcomes in by_rank for outcome in outcomes]

    def _outcomes(self, responses: Sequence[SampleResponse]) -> list[Outcome]:
        sequences = [sequence for response in responses for sequence in response.sequences]
        if any(sequence.stop_reason == "error" for sequence in sequences):
            raise ValueError("Sampling met logits that are not finite. Try a lower --lr or another precision.")
        rows = [row for response in responses for row in rows_of(response)]
        columns = [score(name, reward, rows) for name, reward in self._rewards.items()]
        return [
            Outcome(tuple(rewards), len(sequence.tokens), sequence.stop_reason == "length")
            for sequence, *rewards in zip(sequences, *columns, strict=True)
        ]

    def _summary(self, outcomes: Sequence[Outcome]) -> dict[str, float]:
        rewards, lengths, cut = map(np.array, zip(*outcomes, strict=True))
        values = {"reward": rewards.sum(1).mean(), "reward_std": rewards.sum(1).std()}
        if len(self._rewards) > 1:
            values |= {f"rewards/{name}": mean for name, mean in zip(self._rewards, rewards.mean(0), strict=True)}
        values |= {"completion_length": lengths.mean(), "cut_completions": cut.mean()}
        return {name: float(value) for name, value in values.items()}


def _totals(outcomes: Sequence[Outcome]) -> np.ndarray:
    return np.array([sum(outcome.rewards) for outcome in outcomes], dtype=float)
