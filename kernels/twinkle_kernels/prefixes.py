"""Finds what sequences begin with alike. Does not import torch."""

from twinkle_kernels._prefixes import prefix_tree, sorted_prefixes

__all__ = ["prefix_tree", "sorted_prefixes"]
