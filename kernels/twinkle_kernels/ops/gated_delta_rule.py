"""Gated DeltaNet's linear attention over a packed token stream."""

import torch
from torch import Tensor

from twinkle_kernels.dispatch import pick_backend
from twinkle_kernels.ops.checks import check_rows, check_tensor
from twinkle_kernels.segments import SegmentTree


def gated_delta_rule(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, tree: SegmentTree) -> Tensor:
    """Maps q, k [tokens, key_heads, d] and v [tokens, heads, dv] to [tokens, heads, dv].

    q and k are scaled to unit length, and q then by `d ** -0.5`. Each key head serves consecutive value heads.
    With `log_decay` <= 0 and `beta`, both [tokens, heads], each token updates its head's state [d, dv] and reads it:

        state = exp(log_decay) * state
        state = state + outer(k, beta * (v - k @ state))
        out = q @ state

    A segment starts from its parent's last state, or from zeros.
    """
    return _scan(q, k, v, log_decay, beta, tree, None, False)[0]


def gated_delta_rule_with_states(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, tree: SegmentTree, initial: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Also returns each segment's last state, [segments, heads, d, dv] in fp32.

    A segment without a parent starts from its entry of `initial`. The states carry no gradient.
    """
    out, final = _scan(q, k, v, log_decay, beta, tree, initial, True)
    return out, final.detach()


@torch.compiler.disable  # Traced, a tree's lengths would be constants.
def _scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    tree: SegmentTree,
    initial: Tensor | None,
    keep_final: bool,
) -> tuple[Tensor, Tensor | None]:
    check_tensor("q", q, (tree.token_count, "key_heads", "d"), q.device)
    check_tensor("k", k, q.shape, q.device, q.dtype)
    check_tensor("v", v, (len(q), "heads", "dv"), q.device, q.dtype)
    check_rows("q", q)
    check_rows("v", v)
    check_tensor("log_decay", log_decay, v.shape[:2], q.device)
    check_tensor("beta", beta, v.shape[:2], q.device)
    (_, key_heads, width), (_, heads, value_width) = q.shape, v.shape
    if not 0 < key_heads <= heads or heads % key_heads:
        raise ValueError(f"{heads} value heads cannot be grouped over {key_heads} key heads")
    state_shape = (len(tree), heads, width, value_width)
    if initial is not None:
        check_tensor("initial", initial, state_shape, q.device, torch.float32)
        initial = initial.detach()
    if tree.token_count == 0:
        # Empty sums keep every input in the graph.
        nothing = q.sum() + k.sum() + log_decay.sum() + beta.sum()
        return v + nothing.to(v.dtype), v.new_empty(state_shape, dtype=torch.float32)
    return pick_backend("gated_delta_rule", q).scan(q, k, v, log_decay.float(), beta.float(), tree, initial, keep_final)
