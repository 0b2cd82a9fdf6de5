"""Random streams that depend on what they are for, never on the mesh or on what ran before."""

import hashlib

import torch


def derive_seed(*purpose: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(purpose).encode(), digest_size=8).digest()) >> 1


def seeded_generator(*purpose: object, device: torch.device | str = "cpu") -> torch.Generator:
    return torch.Generator(device).manual_seed(derive_seed(*purpose))
