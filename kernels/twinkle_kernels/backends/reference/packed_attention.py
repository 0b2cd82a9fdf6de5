import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from twinkle_kernels.layout import AttentionLayout

MASKED_QUERY_CHUNK = 1024


def attend(q: Tensor, k: Tensor, v: Tensor, layout: AttentionLayout, scale: float, window: int | None) -> Tensor:
    """Differentiable, because attention libraries bring their own autograd. There is at least one query."""
    value_width = v.shape[2]
    rows = layout.derived(_context_rows, len(k), k.device)
    if rows is not None:
        k, v = k.index_select(0, rows), v.index_select(0, rows)
    q, k, v = _fit_fused_sdpa(q, k, v)

    # One split, not a slice per run: each slice's gradient would be as large as the whole tensor.
    lengths = [run.length for run in layout.runs]
    contexts = [run.context_length for run in layout.runs]
    runs = zip(q.split(lengths), k.split(contexts), v.split(contexts), strict=True)
    out = torch.cat([_attend_run(*run, scale, window) for run in runs if len(run[0])])
    if q.is_cpu:
        # The CPU's SDPA returns zeros for a short row of NaN scores, which would hide an overflow.
        out = out + (q.detach() * 0).sum(2, keepdim=True)
    return out[..., :value_width].contiguous()


def _context_rows(layout: AttentionLayout, key_count: int, device: torch.device) -> Tensor | None:
    """The key rows of every run's context in turn, or None if the keys are already in that order."""
    ranges = [key_range for run in layout.runs for key_range in run.key_ranges]
    rows = torch.cat([torch.arange(start, start + length, device="cpu") for start, length in ranges])
    return None if torch.equal(rows, torch.arange(key_count, device="cpu")) else rows.to(device, non_blocking=True)


def _fit_fused_sdpa(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    """Keeps SDPA off its quadratic-memory fallback, which it takes for unequal widths or strided channels."""
    if q.shape[1] != k.shape[1]:
        # Not every GPU kernel takes grouped heads, and the CPU's sums their gradients in low precision.
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    width = max(q.shape[2], v.shape[2])
    padded = (x if x.shape[2] == width else F.pad(x, (0, width - x.shape[2])) for x in (q, k, v))
    return [x if x.stride(2) == 1 else x.contiguous() for x in padded]


def _attend_run(q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
    context = len(k)
    window = min(window or context, context)
    if len(q) == context == window:
        return _sdpa(q, k, v, scale, None)
    # Masks are made a chunk at a time, and again in the backward pass, so that memory stays linear.
    outputs, end = [], context - len(q)
    for chunk in q.split(MASKED_QUERY_CHUNK):
        seen = slice(max(0, end + 1 - window), end + len(chunk))
        outputs.append(
            checkpoint(
                _masked_sdpa, chunk, k[seen], v[seen], scale, window, use_reentrant=False, preserve_rng_state=False
            )
        )
        end += len(chunk)
    return torch.cat(outputs)


def _masked_sdpa(q: Tensor, k: Tensor, v: Tensor, scale: float, window: int) -> Tensor:
    offset = len(k) - len(q)
    mask = q.new_ones(len(q), len(k), dtype=torch.bool).tril_(offset).triu_(offset + 1 - window)
    return _sdpa(q, k, v, scale, mask)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor | None) -> Tensor:
    q, k, v = (x.transpose(0, 1).unsqueeze(0) for x in (q, k, v))
    out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale)
    return out.squeeze(0).transpose(0, 1)
