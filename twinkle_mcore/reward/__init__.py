"""Rewards: one float for each sampled completion."""

from twinkle_mcore.reward.base import Reward
from twinkle_mcore.reward.gsm8k import GSM8KAccuracyReward, GSM8KFormatReward

__all__ = ["GSM8KAccuracyReward", "GSM8KFormatReward", "Reward"]
REWARDS = {"GSM8KAccuracyReward": GSM8KAccuracyReward, "GSM8KFormatReward": GSM8KFormatReward}
