"""Segment trees, and the delta rule one token at a time."""

import torch
from hypothesis import strategies as st

from twinkle_kernels import SegmentTree

# Siblings, a second root between relatives, and ancestors shorter than a convolution.
FOREST = SegmentTree([17, 2, 5, 1, 66, 3, 16], [None, 0, None, 1, 0, 3, 2])


@st.composite
def trees(draw, lengths=(1, 2, 3, 15, 16, 17, 65)):
    sizes = draw(st.lists(st.sampled_from(lengths), min_size=1, max_size=5))
    return SegmentTree(sizes, [draw(st.sampled_from([None, *range(index)])) for index in range(len(sizes))])


def token_by_token(q, k, v, log_decay, beta, tree, initial=None):
    """Returns the outputs and the last states, in the precision of q."""
    q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], 1)[..., None] for x in (q * q.shape[2] ** -0.5, k))
    steps = zip(q, k, v[:, :, None], *(x.to(q.dtype)[..., None, None] for x in (log_decay.exp(), beta)), strict=True)
    starts = v.new_zeros(len(tree), *k.shape[1:3], v.shape[2]) if initial is None else initial.to(v.dtype)
    outputs, finals = [], []
    for length, parent, start in zip(tree.lengths, tree.parents, starts, strict=True):
        state = start if parent is None else finals[parent]
        for _ in range(length):
            query, key, value, decay, rate = next(steps)
            state = state * decay
            state = state + key * (rate * (value - key.mT @ state))
            outputs.append((query.mT @ state)[:, 0])
        finals.append(state)
    return torch.stack(outputs), torch.stack(finals)
