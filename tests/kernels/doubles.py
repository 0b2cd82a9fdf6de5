"""Accelerator libraries on CPU tensors. Each double does what its library documents, and refuses what it refuses."""

import contextlib
import importlib
import itertools
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

import pytest
import torch
import torch.nn.functional as F

from twinkle_kernels.dispatch import forget_choices


@contextlib.contextmanager
def available_on_any_device(*backends):
    with pytest.MonkeyPatch.context() as patch:
        for backend in backends:
            package = importlib.import_module(f"twinkle_kernels.backends.{backend}")
            patch.setattr(package, "unavailable", lambda device, dtype: None)
        forget_choices()
        try:
            yield patch
        finally:
            forget_choices()


def banded(q, k, v, query_bounds, key_bounds, scale, before=None, after=None, bottom_right=True):
    """A query sees from `before` keys before its diagonal to `after` keys after it; None is no limit."""
    assert query_bounds[0] == key_bounds[0] == 0 and (query_bounds[-1], key_bounds[-1]) == (len(q), len(k))
    dtype, outputs = q.dtype, []
    q, k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    for (a, b), (c, d) in zip(itertools.pairwise(query_bounds), itertools.pairwise(key_bounds), strict=True):
        ahead = torch.arange(d - c) - torch.arange(b - a)[:, None] - ((d - c) - (b - a)) * bottom_right
        hidden = (ahead < (-len(k) if before is None else -before)) | (ahead > (len(k) if after is None else after))
        scores = (torch.einsum("qhd,khd->hqk", q[a:b], k[c:d]) * scale).masked_fill(hidden, -torch.inf)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), v[c:d]))
    return torch.cat(outputs).to(dtype)


def gradients(function, inputs, grad):
    """Also inside an op's kernel, below which autograd is switched off."""
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False), torch.enable_grad():
        leaves = [x.detach().double().requires_grad_() for x in inputs]
        grads = torch.autograd.grad(function(*leaves), leaves, grad.double())
    return [result.to(x.dtype).contiguous() for result, x in zip(grads, inputs, strict=True)]


def _cuda_bounds(tensors, query_bounds, key_bounds, max_queries, max_keys):
    for x in tensors:
        assert x.stride(-1) == 1 and x.data_ptr() % 16 == 0
        assert all(size % 8 == 0 for size in (x.shape[-1], *x.stride()[:-1]))
    for bounds, longest in ((query_bounds, max_queries), (key_bounds, max_keys)):
        assert bounds.dtype == torch.int32 and bounds.is_contiguous()
        assert bounds.diff().max() <= longest <= bounds[-1]
    return query_bounds.tolist(), key_bounds.tolist()


def _flash(q, k, v, lengths, scale, causal, window):
    assert q.dim() == 3 and k.shape == v.shape and q.shape[2] == k.shape[2] <= 256
    assert not 192 < q.shape[2] <= 224, "no backward pass on sm_86"
    before, after = (None if side is None or side < 0 else side for side in window)
    bounds = _cuda_bounds((q, k, v), *lengths)
    return banded(q, k, v, *bounds, q.shape[2] ** -0.5 if scale is None else scale, before, 0 if causal else after)


def _efficient(q, k, v, lengths, mask_type, scale, window):
    assert len(q) == 1 and q.shape[2] == k.shape[2] == v.shape[2], "one sequence of tokens, and no grouped heads"
    options = (window - 1 if window else None, 0 if mask_type else None, mask_type == 2)
    return banded(q[0], k[0], v[0], *_cuda_bounds((q, k, v), *lengths), scale, *options)[None]


def _flash_forward(q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, debug, *, scale=None, **window):
    assert q.dtype in (torch.float16, torch.bfloat16) and dropout == 0
    sides = window.get("window_size_left"), window.get("window_size_right")
    return _flash(q, k, v, (cu_q, cu_k, max_q, max_k), scale, causal, sides), *(torch.empty(0) for _ in range(4))


def _flash_backward(
    grad, q, k, v, out, lse, cu_q, cu_k, max_q, max_k, dropout, causal, rng, _, *, scale=None, **window
):
    sides = window.get("window_size_left"), window.get("window_size_right")
    return gradients(lambda *x: _flash(*x, (cu_q, cu_k, max_q, max_k), scale, causal, sides), (q, k, v), grad)


def _efficient_forward(q, k, v, bias, cu_q, cu_k, max_q, max_k, dropout, mask, keep_lse=False, *, scale, window_size=0):
    out = _efficient(q, k, v, (cu_q, cu_k, max_q, max_k), mask, scale, window_size)
    return out, torch.empty(len(cu_q) - 1, q.shape[2], max_q * keep_lse), torch.empty(()), torch.empty(()), max_q, 0


def _efficient_backward(grad, q, k, v, bias, out, cu_q, cu_k, max_q, max_k, lse, *others, scale, window_size=0):
    _dropout, _seed, _offset, mask, _bias_needs_grad = others
    assert lse.numel() and out.shape == grad.shape
    lengths = (cu_q, cu_k, max_q, max_k)
    return *gradients(lambda *x: _efficient(*x, lengths, mask, scale, window_size), (q, k, v), grad), None


@contextlib.contextmanager
def torch_attention_kernels():
    """CPU kernels for torch's CUDA attention ops, so that calls go through the real schemas and derivatives."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        for kernel in (_flash_forward, _flash_backward, _efficient_forward, _efficient_backward):
            library.impl("_{}_attention_{}".format(*kernel.__name__[1:].split("_")), kernel, "CPU")
        yield


def _flash_attn_2(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
    dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), *, deterministic=False,
):  # fmt: skip
    assert dropout_p == 0
    return _flash(q, k, v, (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k), softmax_scale, causal, window_size)


def _flash_attn_3(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q=None, seqused_k=None,
    softmax_scale=None, causal=False, qv=None, q_descale=None, k_descale=None, v_descale=None, window_size=(-1, -1),
    *, deterministic=False,
):  # fmt: skip
    assert all(unused is None for unused in (seqused_q, seqused_k, qv, q_descale, k_descale, v_descale))
    return _flash(q, k, v, (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k), softmax_scale, causal, window_size)


def install_flash_attn(patch):
    for version, name, function in ((2, "flash_attn", _flash_attn_2), (3, "flash_attn_interface", _flash_attn_3)):
        module = ModuleType(name)
        module.__spec__, module.flash_attn_varlen_func = ModuleSpec(name, None), function
        patch.setitem(sys.modules, name, module)
        # Imported afresh against the double, and forgotten with it.
        ours = f"twinkle_kernels.backends.flash_attn_{version}.packed_attention"
        patch.setitem(sys.modules, ours, None)
        del sys.modules[ours]


def npu_fusion_attention(
    query, key, value, head_num, input_layout, pse=None, padding_mask=None, atten_mask=None, scale=1.0, keep_prob=1.0,
    pre_tockens=2**31 - 1, next_tockens=2**31 - 1, inner_precise=0, prefix=None, actual_seq_qlen=None,
    actual_seq_kvlen=None, sparse_mode=0,
):  # fmt: skip
    assert input_layout == "TND" and head_num == query.shape[1] <= 256 and keep_prob == 1
    assert key.shape == value.shape and query.shape[2] == key.shape[2] <= 768
    assert type(actual_seq_qlen) is type(actual_seq_kvlen) is list and len(actual_seq_qlen) <= 1024
    assert actual_seq_qlen[0] > 0, "the lengths are cumulative ends, without a leading 0"
    band = (None, None, True)
    if atten_mask is not None:
        assert atten_mask.dtype == torch.bool and atten_mask.shape == (2048, 2048)
        assert torch.equal(atten_mask[::89], torch.arange(2048) > torch.arange(0, 2048, 89)[:, None])
        band = {2: (None, 0, False), 3: (None, 0, True), 4: (pre_tockens, next_tockens, True)}[sparse_mode]
    out = banded(query, key, value, [0, *actual_seq_qlen], [0, *actual_seq_kvlen], scale, *band)
    return out, None, None, None, 0, 0, 0


def npu_rms_norm(x, gamma, epsilon=1e-6):
    assert x.dim() >= 2 and gamma.dtype in (x.dtype, torch.float32)
    rstd = torch.rsqrt(x.float().square().mean(-1, keepdim=True) + epsilon)
    return (x * rstd * gamma).to(x.dtype).contiguous(), rstd


def npu_rms_norm_backward(dy, x, gamma, rstd):
    assert dy.shape == x.shape and dy.dtype == x.dtype and rstd.dtype == torch.float32
    unit, scaled = x * rstd, dy.float() * gamma
    dx = (scaled - unit * (scaled * unit).mean(-1, keepdim=True)) * rstd
    return dx.to(x.dtype).contiguous(), (dy * unit).flatten(0, -2).sum(0)


def npu_swiglu(x, dim=-1):
    assert x.is_contiguous() and x.numel()
    gate, up = x.double().chunk(2, dim)
    return (F.silu(gate) * up).to(x.dtype)


def npu_swiglu_backward(grad, x, dim=-1):
    assert grad.is_contiguous()
    return gradients(lambda x: npu_swiglu(x, dim), [x], grad)[0]


def npu_rotary_mul(x, r1, r2, rotary_mode="half"):
    batch, tokens, heads, width = x.shape
    assert rotary_mode == "half" and r1.shape == r2.shape == (1, tokens, 1, width)
    assert x.numel() and width < 896 and batch < 1000 and heads < 1000
    first, second = x.double().chunk(2, -1)
    rotated = x.double() * r1.to(x.dtype) + torch.cat([-second, first], -1) * r2.to(x.dtype)
    return rotated.to(x.dtype).contiguous()


def install_torch_npu(patch):
    """Returns the list of the ops called."""
    called = []

    def recorded(op):
        return lambda *args, **kwargs: called.append(op.__name__) or op(*args, **kwargs)

    for name, op in globals().items():
        if name.startswith("npu_"):
            patch.setattr(torch.ops.npu, name, recorded(op), raising=False)
    return called
