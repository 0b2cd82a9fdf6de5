"""Start vLLM beside a trainer, and keep it on the trainer's weights."""

import copy
import dataclasses
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from twinkle_mcore.bridge.backbone import Backbone
from twinkle_mcore.bridge.lora_config import LoraPlan
from twinkle_mcore.bridge.mappings import Kind
from twinkle_mcore.bridge.stored_names import StoredLayout
from twinkle_mcore.bridge.tiles import Tile, whole_box
from twinkle_mcore.checkpoint.merging import merged
from twinkle_mcore.model.policy import Policy
from twinkle_mcore.model.slot import Slot
from twinkle_mcore.runtime import launcher
from twinkle_mcore.runtime.groups import host_world
from twinkle_mcore.runtime.hub import resolve_model
from twinkle_mcore.runtime.messages import together
from twinkle_mcore.sampler.backend import Adapter, SavedAdapter, Setup
from twinkle_mcore.sampler.vllm_engine import VLLMEngine
from twinkle_mcore.sampler.weight_stream import NamedTensors, deliver, whole_tensors

_SET_HERE = ("model", "logprobs_mode", "distributed_executor_backend", "pipeline_parallel_size", "data_parallel_size")
_MEMORY_BESIDE_A_TRAINER = 0.3
_LORA_RANK = 64
_LORA_MODULES = {
    *("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"),
    *("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj"),
}

type _Contents = tuple[int, Slot | None, int]  # the base weights' version, and a merged adapter with its own
_AS_PUBLISHED: _Contents = (0, None, 0)


def check_engine_args(arguments: Mapping[str, Any]) -> None:
    import vllm

    known = {field.name for field in dataclasses.fields(vllm.EngineArgs)}
    for name in arguments:
        if name in _SET_HERE:
            raise ValueError(f"vLLMSampler sets {name} itself; leave it out of engine_args.")
        if name not in known:
            raise ValueError(f"vLLM has no engine argument {name!r}.")


class VLLMBackend:
    def __init__(self, setup: Setup, given: Mapping[str, Any], earlier: VLLMEngine | None) -> None:
        """An engine cannot be restarted, so one that served an earlier trainer is kept and filled again."""
        self._policy = policy = setup.policy
        if (size := (earlier.arguments if earlier else given).get("tensor_parallel_size")) not in (None, setup.tp_size):
            raise ValueError(
                f"vLLM has tensor_parallel_size={size}, but the sampler's mesh has tp_size={setup.tp_size}. "
                "Give the sampler a device_mesh of that size."
            )
        self.engine = earlier or VLLMEngine({**_default_arguments(setup), **given})
        from_files = earlier is None and (policy is None or _was_loaded_from(policy, setup.model_id))
        self._contents = _AS_PUBLISHED if from_files else None
        self._requests: dict[object, tuple[object, Any]] = {}  # by adapter: its version, and vLLM's LoRARequest
        self._outdated: list[Any] = []
        self._scratch = tempfile.TemporaryDirectory(prefix="twinkle-mcore-")

    def prepare(self, adapter: Adapter, merge: bool) -> Any:
        if self.engine.is_asleep:
            self.engine.llm.wake_up()
            self.engine.is_asleep = False
        merges = isinstance(adapter, Slot) and (merge or not self._applies(adapter))
        if self._policy is not None:
            self._hold(self._policy, adapter if merges and isinstance(adapter, Slot) else None)
        if adapter is None or merges:
            return None
        if not self.engine.arguments["enable_lora"]:
            raise ValueError("adapter_path needs engine_args={'enable_lora': True}.")
        key, version = (adapter, adapter.version) if isinstance(adapter, Slot) else (adapter.folder, adapter)
        if key not in self._requests or self._requests[key][0] != version:
            request = self._lora_request(adapter)
            self._outdated += [self._requests[key][1]] if key in self._requests else []
            self._requests[key] = version, request
        self._drop_outdated()
        return self._requests[key][1]

    def _applies(self, slot: Slot) -> bool:
        """Whether vLLM's own LoRA can compute this adapter."""
        assert slot.adapter is not None
        plan, arguments = slot.adapter.plan, self.engine.arguments
        return arguments["enable_lora"] and _is_plain(plan) and plan.config.r <= arguments["max_lora_rank"]

    def _hold(self, policy: Policy, slot: Slot | None) -> None:
        wanted = policy.slots.base.version, slot, slot.version if slot else 0
        if wanted == self._contents:
            return
        if self.engine.jobs and slot is not (self._contents or wanted)[1]:
            raise RuntimeError("vLLM holds one merged adapter at a time: finish the running jobs before changing it.")
        tensors, llm = _checkpoint_tensors(policy.backbone, slot), self.engine.llm
        self._contents = None  # until the whole stream has arrived
        deliver(
            policy.backbone,
            tensors,
            lambda stream: llm.collective_rpc("reload_weights", kwargs={"weights_iterator": stream}),
        )
        self.reset_prefix_cache()
        self._contents = wanted

    def _lora_request(self, adapter: Slot | SavedAdapter) -> Any:
        """Under a new name and number each time, since vLLM caches weights and prefixes by those."""
        from vllm.lora.request import LoRARequest

        number = next(self.engine.numbers)
        if isinstance(adapter, SavedAdapter):
            return LoRARequest(f"adapter-{number}", number, str(adapter.folder))
        assert self._policy is not None and adapter.adapter is not None
        trainer, lora, folder = self._policy.backbone, adapter.adapter, Path(self._scratch.name, str(number))

        def write(stream: NamedTensors) -> None:
            copy.deepcopy(lora.plan.config).save_pretrained(str(folder))
            save_file({name: tensor.cpu() for name, tensor in stream}, folder / "adapter_model.safetensors")

        deliver(trainer, whole_tensors(trainer, adapter.stored_pieces(), lora.shapes, trainer.dtype), write)
        return LoRARequest(f"adapter-{number}", number, str(folder))

    def _drop_outdated(self) -> None:
        in_use = [job.adapter for job in self.engine.jobs]
        for request in [request for request in self._outdated if request not in in_use]:
            self._outdated.remove(request)
            self.engine.llm.remove_lora(request.lora_int_id)
            shutil.rmtree(Path(self._scratch.name, str(request.lora_int_id)), ignore_errors=True)

    def reset_prefix_cache(self) -> None:
        self.engine.llm.reset_prefix_cache(reset_running_requests=True)

    def sleep(self) -> bool:
        if self.engine.arguments["enable_sleep_mode"] and not self.engine.is_asleep:
            self.engine.llm.sleep(level=1)
            self.engine.is_asleep = True
        return True

    def close(self) -> None:
        self.sleep()
        self._scratch.cleanup()


def _default_arguments(setup: Setup) -> dict[str, Any]:
    from vllm.platforms import current_platform

    policy = setup.policy
    arguments = {
        "model": str(together("fetching the model", host_world(), lambda: resolve_model(setup.model_id))),
        "tensor_parallel_size": setup.tp_size,
        "logprobs_mode": "processed_logprobs",  # after temperature and truncation
        "max_logprobs": -1,
        "max_model_len": -1,  # the longest that fits
        "enable_prefix_caching": True,
        "enable_sleep_mode": current_platform.is_sleep_mode_available(),
        "enable_lora": policy is None or policy.slots.has_adapter(None),
        "max_lora_rank": _LORA_RANK,
        "disable_log_stats": True,
    }
    if launcher.world_size() > 1:
        arguments["distributed_executor_backend"] = "external_launcher"
    if policy is not None:
        arguments["dtype"] = str(policy.backbone.dtype).removeprefix("torch.")
        arguments["gpu_memory_utilization"] = _MEMORY_BESIDE_A_TRAINER
    return arguments


def _was_loaded_from(policy: Policy, model_id: str) -> bool:
    return policy.backbone.source is not None and policy.folder.resolve() == resolve_model(model_id).resolve()


def _is_plain(plan: LoraPlan) -> bool:
    modules = {name.split(".")[-2] for name in plan.targets}
    return modules <= _LORA_MODULES and not (plan.saved_whole or plan.config.rank_pattern or plan.config.alpha_pattern)


def _checkpoint_tensors(trainer: Backbone, slot: Slot | None) -> NamedTensors:
    """Named and shaped as in the model's files, with the slot's adapter merged into each copy."""
    architecture, adapter = trainer.architecture, slot.adapter if slot else None
    if (
        adapter
        and trainer.tied
        and adapter.plan.changes_any(*map(architecture.weight_name, (Kind.HEAD, Kind.EMBEDDING)))
    ):
        raise ValueError("vLLM cannot take an adapter on a tied embedding or head. Use TorchSampler.")
    layout = trainer.source.layout if trainer.source else StoredLayout(architecture.family.stored, trainer.shapes)
    trained = (
        dict(whole_tensors(trainer, slot.exact_pieces(), adapter.shapes, torch.float32)) if slot and adapter else {}
    )

    def stored(tensors: NamedTensors) -> NamedTensors:
        for name, base in tensors:
            box, values = whole_box(base.shape), merged(name, base, 0, trained, adapter.plan.targets if adapter else {})
            for tile in layout.split(Tile(name, tuple(base.shape), box, values.reshape(box.rows, box.columns))):
                yield tile.name, tile.values.reshape(tile.shape).to(base.dtype)

    return stored(whole_tensors(trainer, trainer.pieces(), trainer.shapes, trainer.dtypes))
