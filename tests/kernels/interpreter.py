"""Turns on Triton's interpreter where there is no GPU, and makes it behave as a GPU does."""

import dataclasses
import functools
import importlib.util
import os

import numpy as np
import torch


def interpret_triton_without_a_gpu():
    if not torch.cuda.is_available() and importlib.util.find_spec("triton"):
        os.environ["TRITON_INTERPRET"] = "1"
        _adjust_interpreter()


@functools.cache
def _adjust_interpreter():
    import triton.language as tl
    from triton.runtime import interpreter, jit

    # If something imported Triton before the variable was set, `tl.sum` and the like refuse to be interpreted.
    interpreted = functools.cache(interpreter.InterpretedFunction)
    jit.JITFunction.__call__ = lambda self, *args, **kwargs: interpreted(self.fn)(*args, **kwargs)

    # Each nested call patches the whole language again, which is most of the run time. Once a launch is enough.
    patch_language, run_grid, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        modules = frozenset(id(value) for value in function.__globals__.values() if value is tl or value is tl.core)
        if modules not in patched:
            patched[modules] = patch_language(function)
        return patched[modules]

    def run_quietly(self, *args, **kwargs):
        patched.clear()
        with np.errstate(all="ignore"):
            return run_grid(self, *args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, run_quietly

    # Half of what remains goes on overflow checks, whose results it drops unless it is debugging.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # It truncates to bf16, where a GPU rounds to nearest.
    convert = interpreter._convert_float

    def convert_like_a_gpu(values, source, target, rounding):
        if (source, target) == (tl.float32, tl.bfloat16):
            return torch.from_numpy(np.array(values)).bfloat16().view(torch.uint16).numpy()
        if (source, target) == (tl.bfloat16, tl.float32):
            return values.astype(np.uint32) << 16
        return convert(values, source, target, rounding)

    interpreter._convert_float = convert_like_a_gpu

    # Triton 3.6's takes no bool arguments, and with a recent NumPy no run-time loop bounds.
    to_argument, patch_tensor = interpreter._implicit_cvt, interpreter._patch_lang_tensor

    def to_argument_or_flag(value):
        if isinstance(value, bool):
            return tl.tensor(interpreter.TensorHandle(np.array([value]), tl.int1), tl.int1)
        return to_argument(value)

    def patch_tensor_and_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._implicit_cvt, interpreter._patch_lang_tensor = to_argument_or_flag, patch_tensor_and_index
