"""Losses. Each is a few lines over the scores of a micro-batch's labels; docs/losses.md defines them."""

from twinkle_mcore.loss.base import CrossEntropyLoss, Loss
from twinkle_mcore.loss.distillation import GKDLoss
from twinkle_mcore.loss.policy import BNPOLoss, CISPOLoss, DRGRPOLoss, GRPOLoss, GSPOLoss, PPOLoss, SAPOLoss
from twinkle_mcore.loss.preference import CPOLoss, DPOLoss, ORPOLoss, SimPOLoss

__all__ = [
    "BNPOLoss",
    "CISPOLoss",
    "CPOLoss",
    "CrossEntropyLoss",
    "DPOLoss",
    "DRGRPOLoss",
    "GKDLoss",
    "GRPOLoss",
    "GSPOLoss",
    "Loss",
    "ORPOLoss",
    "PPOLoss",
    "SAPOLoss",
    "SimPOLoss",
]
LOSSES = {name: globals()[name] for name in __all__ if name != "Loss"}
