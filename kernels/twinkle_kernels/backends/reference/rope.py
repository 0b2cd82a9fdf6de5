from torch import Tensor


def rotate(x: Tensor, cos: Tensor, sin: Tensor, direction: float) -> Tensor:
    """Returns a new contiguous tensor. `direction` multiplies sin: -1 gives the transpose, which is the gradient."""
    tokens, half = cos.shape
    shape = (tokens, *[1] * (x.dim() - 2), half)
    cos, sin = cos.reshape(shape), sin.reshape(shape)
    first, second = x[..., :half], x[..., half : 2 * half]
    out = x.new_empty(x.shape)
    out[..., :half] = (first * cos).addcmul_(second, sin, value=-direction)
    out[..., half : 2 * half] = (second * cos).addcmul_(first, sin, value=direction)
    out[..., 2 * half :] = x[..., 2 * half :]
    return out
