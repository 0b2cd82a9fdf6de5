"""Make doubles look like installed libraries on a CUDA machine, and undo it."""

import contextlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

import pytest

from twinkle_kernels import dispatch
from twinkle_kernels.backends import transformer_engine as backend
from twinkle_mcore.engine import apex_adam
from twinkle_mcore.layers import fp8, fused_weight_gradient, libraries


def _forget():
    for cached in (apex_adam.apex_adam_works, fused_weight_gradient.apex_accumulates, fp8._library, fp8._quantizer):
        cached.cache_clear()
    for op in ("packed_attention", "rms_norm"):
        sys.modules.pop(f"{backend.__name__}.{op}", None)
    dispatch.forget_choices()


@contextlib.contextmanager
def installed(double, **replacements):
    """Yields the double's count of calls. `replacements` swap its functions and classes by name."""
    with pytest.MonkeyPatch.context() as patch:
        for name, contents in double.MODULES.items():
            module = ModuleType(name)
            vars(module).update({key: replacements.get(key, value) for key, value in contents.items()})
            module.__spec__, module.__path__ = ModuleSpec(name, None), []
            patch.setitem(sys.modules, name, module)
            parent, _, leaf = name.rpartition(".")
            if parent:
                setattr(sys.modules[parent], leaf, module)
            if name == "fused_weight_gradient_mlp_cuda":  # Megatron looked for it when it was imported.
                patch.setattr(sys.modules["megatron.core.tensor_parallel.layers"], name, module, raising=False)
        for user in (libraries, backend):
            patch.setattr(user, "why_not_cuda", lambda device: None)
        patch.setattr(backend, "PRIORITY", 100)  # ahead of the CPU's own kernels
        _forget()
        double.calls.clear()
        try:
            yield double.calls
        finally:
            _forget()
