"""The two samplers."""

import functools
import importlib.util
from collections.abc import Mapping
from typing import Any

from twinkle_mcore.runtime.log import get_logger
from twinkle_mcore.runtime.mesh import DeviceMesh
from twinkle_mcore.sampler.backend import Backend, Setup
from twinkle_mcore.sampler.base import Location, Sampler
from twinkle_mcore.sampler.options import EngineOptions
from twinkle_mcore.sampler.torch_backend import TorchBackend
from twinkle_mcore.sampler.vllm_backend import VLLMBackend, check_engine_args
from twinkle_mcore.sampler.vllm_engine import VLLMEngine

# These change only how vLLM uses its device, so a program that sets them gets the same samples without it.
_VLLM_TUNING = (
    *("gpu_memory_utilization", "enforce_eager", "enable_prefix_caching", "enable_sleep_mode", "max_logprobs"),
    *("enable_lora", "max_lora_rank", "enable_chunked_prefill", "kv_cache_memory_bytes", "tensor_parallel_size"),
)


class TorchSampler(Sampler):
    """Samples with the layers that train, and needs no other library."""

    def __init__(
        self,
        model_id: Location,
        engine_args: Mapping[str, Any] | None = None,
        device_mesh: DeviceMesh | None = None,
        remote_group: str | None = None,
    ) -> None:
        self._options = EngineOptions.of(engine_args or {})
        super().__init__(model_id, device_mesh, remote_group)

    def _start(self, setup: Setup) -> Backend:
        return TorchBackend(setup, self._options)


class vLLMSampler(Sampler):
    """Samples with vLLM. On a CPU where that cannot run, it says so and uses the built-in engine."""

    def __init__(
        self,
        model_id: Location,
        engine_args: Mapping[str, Any] | None = None,
        device_mesh: DeviceMesh | None = None,
        remote_group: str | None = None,
    ) -> None:
        super().__init__(model_id, device_mesh, remote_group)
        self._arguments = dict(engine_args or {})
        self._fallback: EngineOptions | None = None
        self._engine: VLLMEngine | None = None
        if (obstacle := _why_no_vllm(self.device.type)) is None:
            check_engine_args(self._arguments)
        elif self.device.type != "cpu":
            raise ImportError(f"vLLMSampler needs vLLM, but {obstacle}. Install it, or use TorchSampler.")
        else:
            unused = tuple(name for name in self._arguments if name in _VLLM_TUNING)
            self._fallback = EngineOptions.of({k: v for k, v in self._arguments.items() if k not in unused})
            _announce_fallback(obstacle, unused)

    def _start(self, setup: Setup) -> Backend:
        if self._fallback is not None:
            return TorchBackend(setup, self._fallback)
        backend = VLLMBackend(setup, self._arguments, self._engine)
        self._engine = backend.engine
        return backend


def _why_no_vllm(device_type: str) -> str | None:
    if importlib.util.find_spec("vllm") is None:
        return "vLLM is not installed"
    try:
        from vllm.platforms import current_platform
    except ImportError as error:
        return f"importing vLLM failed ({error})"
    return "this build of vLLM is not for CPUs" if device_type == "cpu" and not current_platform.is_cpu() else None


@functools.cache
def _announce_fallback(obstacle: str, unused: tuple[str, ...]) -> None:
    ending = f", where {', '.join(unused)} do not apply" if unused else ""
    get_logger().warning("vLLMSampler uses the built-in sampler%s: %s.", ending, obstacle)
