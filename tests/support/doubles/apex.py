"""apex's two CUDA extensions in plain PyTorch, with their argument orders and what they require of their inputs."""

import collections

import torch

calls = collections.Counter()


def multi_tensor_adam(chunk_size, noop_flag, tensor_lists, lr, beta1, beta2, epsilon, step, mode, correct, decay, /):
    calls["adam"] += 1
    assert noop_flag.dtype == torch.int32 and type(step) is int and len(tensor_lists) == 4 and tensor_lists[0]
    for tensors in zip(*tensor_lists, strict=True):
        assert all(tensor.is_contiguous() and tensor.dtype == torch.float32 for tensor in tensors)
        grad, weight, mean, square = (tensor.data.view(-1) for tensor in tensors)
        grad = grad if mode else grad + decay * weight
        mean.copy_(beta1 * mean + (1 - beta1) * grad)
        square.copy_(beta2 * square + (1 - beta2) * grad * grad)
        first, second = (1 - beta**step if correct else 1 for beta in (beta1, beta2))
        weight -= lr * (mean / first / ((square / second).sqrt() + epsilon) + (decay * weight if mode else 0))


def wgrad_gemm_accum_fp32(x, grad, total, /):
    calls["wgrad"] += 1
    # The extension takes raw pointers and checks none of this.
    assert x.is_contiguous() and grad.is_contiguous() and total.is_contiguous()
    assert x.dtype == grad.dtype and total.dtype == torch.float32 and total.shape == (grad.shape[-1], x.shape[-1])
    total += grad.flatten(0, -2).float().T @ x.flatten(0, -2).float()


MODULES = {
    "amp_C": {"multi_tensor_adam": multi_tensor_adam},
    "fused_weight_gradient_mlp_cuda": {"wgrad_gemm_accum_fp32": wgrad_gemm_accum_fp32},
}
