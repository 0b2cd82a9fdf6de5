"""The part of vLLM 0.36 that the sampler calls, with its names and caching rules, computed by transformers and PEFT."""

import copy
import enum
import shutil
import sys
import tempfile
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file

from twinkle_mcore.verify.fixtures import load_model


@dataclass
class EngineArgs:
    model: str
    dtype: str = "auto"
    tensor_parallel_size: int = 1
    distributed_executor_backend: str | None = None
    gpu_memory_utilization: float = 0.9
    logprobs_mode: str = "raw_logprobs"
    max_logprobs: int = 20
    max_model_len: int | None = None
    enable_prefix_caching: bool | None = None
    enable_sleep_mode: bool = False
    enable_lora: bool = False
    max_lora_rank: int = 16
    disable_log_stats: bool = False


RequestOutputKind = enum.Enum("RequestOutputKind", ["CUMULATIVE", "DELTA", "FINAL_ONLY"])


@dataclass
class SamplingParams:
    max_tokens: int = 16
    seed: int | None = None
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    stop_token_ids: Any = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool = True
    output_kind: Any = RequestOutputKind.CUMULATIVE


@dataclass
class LoRARequest:
    lora_name: str
    lora_int_id: int
    lora_path: str


def _scores(logprobs, token, count):
    return {
        own: SimpleNamespace(logprob=float(logprobs[own])) for own in [token, *logprobs.topk(count).indices.tolist()]
    }


class LLMEngine:
    def __init__(self, arguments):
        self.arguments, self.model = arguments, load_model(arguments.model, torch.float32)
        self.model_config = SimpleNamespace(max_model_len=self.model.config.max_position_embeddings)
        self.requests, self.loras, self.reloads = {}, {}, 0
        self.asleep = self.prefixes_are_stale = False
        self.fail_after = None

    @classmethod
    def from_engine_args(cls, engine_args):
        return cls(engine_args)

    def add_request(self, request_id, prompt, params, lora_request=None):
        assert isinstance(request_id, str) and request_id not in self.requests and params.max_tokens >= 1
        assert params.output_kind is RequestOutputKind.DELTA and -(2**63) <= params.seed < 2**63
        if lora_request and lora_request.lora_int_id not in self.loras:  # a known number is never read again
            assert self.arguments.enable_lora
            adapted = PeftModel.from_pretrained(copy.deepcopy(self.model), lora_request.lora_path)
            self.loras[lora_request.lora_int_id] = adapted
        generator = torch.Generator().manual_seed(params.seed)
        self.requests[request_id] = prompt["prompt_token_ids"], [], params, lora_request, generator

    def abort_request(self, request_ids):
        for name in request_ids:
            self.requests.pop(name, None)

    @torch.no_grad()
    def step(self):
        assert not self.asleep and not self.prefixes_are_stale
        return [self._advance(name, *request) for name, request in list(self.requests.items())]

    def _advance(self, name, prompt, tokens, params, lora, generator):
        logits = (self.loras[lora.lora_int_id] if lora else self.model)(torch.tensor([prompt + tokens])).logits[0]
        raw, processed = logits.log_softmax(1), (logits[-1] / params.temperature).log_softmax(0)
        scored = None
        if params.prompt_logprobs is not None and not tokens:
            scored = [None, *(_scores(raw[at], own, params.prompt_logprobs) for at, own in enumerate(prompt[1:]))]
        tokens.append(token := int(processed.exp().multinomial(1, generator=generator)))
        reason = "stop" if token in params.stop_token_ids else "length" if len(tokens) == params.max_tokens else None
        if reason:
            del self.requests[name]
        reported = processed if self.arguments.logprobs_mode == "processed_logprobs" else raw[-1]
        logprobs = None if params.logprobs is None else [_scores(reported, token, params.logprobs)]
        delta = SimpleNamespace(token_ids=[token], logprobs=logprobs, finish_reason=reason)
        return SimpleNamespace(request_id=name, outputs=[delta], prompt_logprobs=scored)

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None):
        assert not self.asleep
        return [getattr(self, f"_{method}")(*args, **kwargs or {})]

    def _reload_weights(self, weights_iterator):
        tensors, source = {}, Path(self.arguments.model)
        for name, tensor in weights_iterator:
            tensors[name] = tensor.clone()
            tensor.zero_()  # The tensors are the receiver's to change.
            if len(tensors) == self.fail_after:
                raise MemoryError("out of memory")
        assert tensors.keys() == load_file(source / "model.safetensors").keys()
        with tempfile.TemporaryDirectory() as folder:
            shutil.copy(source / "config.json", folder)
            save_file(tensors, Path(folder, "model.safetensors"))
            self.model = copy.deepcopy(load_model(folder, torch.float32))
        self.reloads, self.prefixes_are_stale = self.reloads + 1, True

    def remove_lora(self, lora_id):
        return self.loras.pop(lora_id, None) is not None

    def reset_prefix_cache(self, reset_running_requests=False):
        self.prefixes_are_stale = False

    def sleep(self, level=1):
        assert self.arguments.enable_sleep_mode
        self.asleep = True

    def wake_up(self, tags=None):
        self.asleep = False


def install(monkeypatch, for_cpu=True):
    platform = SimpleNamespace(is_cpu=lambda: for_cpu, is_sleep_mode_available=lambda: True)
    for name, contents in {
        "vllm": {"EngineArgs": EngineArgs, "LLMEngine": LLMEngine},
        "vllm.inputs": {"tokens_input": lambda ids: {"type": "token", "prompt_token_ids": ids}},
        "vllm.lora.request": {"LoRARequest": LoRARequest},
        "vllm.platforms": {"current_platform": platform},
        "vllm.sampling_params": {"RequestOutputKind": RequestOutputKind, "SamplingParams": SamplingParams},
    }.items():
        module = ModuleType(name)
        vars(module).update(contents, __spec__=ModuleSpec(name, None))
        monkeypatch.setitem(sys.modules, name, module)
