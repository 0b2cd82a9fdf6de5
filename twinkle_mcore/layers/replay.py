"""The layers' forward and backward passes for one shape of micro-batch, as two CUDA graphs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from twinkle_mcore.layers.adapter import AdapterWeights, Replacement
from twinkle_mcore.layers.context import TokenContext
from twinkle_mcore.runtime.garbage import collection_paused

type Layers = Callable[[Tensor, TokenContext], Tensor]
type Pass = Callable[[], None]


class GraphMemory:
    """One pool for graphs that never hold activations at the same time."""

    def __init__(self, size: int) -> None:
        self._pool, self._stream, self._unreserved = torch.cuda.graph_pool_handle(), torch.cuda.Stream(), size

    def warm_up(self, run: Pass) -> None:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            run()
        torch.cuda.current_stream().wait_stream(self._stream)

    def capture(self, run: Pass) -> Pass:
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as NCCL's watchdog and a loader's, may use the device meanwhile.
        # Destroying a dropped model's graphs would spoil a capture.
        with collection_paused(), torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            # One block for all to cut up: the pool cannot serve a longer micro-batch from a shorter one's blocks.
            torch.empty(self._unreserved, dtype=torch.uint8, device="cuda")
            self._unreserved = 0
            run()
        return graph.replay


class _FixedPasses:
    """The passes between tensors that stay where they are. A gradient comes and goes in the output's place."""

    def __init__(self, layers: Layers, modules: Sequence[nn.Module], hidden: Tensor, context: TokenContext) -> None:
        self._layers, self._needs_gradient = layers, hidden.requires_grad
        self.input, self.output = hidden.detach().clone(), torch.empty_like(hidden)
        rotary = {kind: (cos.clone(), sin.clone()) for kind, (cos, sin) in context.rotary.items()}
        self._stand_ins = _StandIns()
        self.context = replace(context, rotary=rotary, adapter=self._stand_ins.within(context.adapter, modules))
        self.has_backward = False
        self._open: list[Tensor] = []

    def forward(self) -> None:
        leaf = self.input.detach().requires_grad_(self._needs_gradient)
        result = self._layers(leaf, self.context)
        self.output.copy_(result.detach())
        self.has_backward = result.requires_grad
        self._open = [leaf, result] if self.has_backward else []

    def backward(self) -> None:
        (leaf, result), self._open = self._open, []
        result.backward(self.output)
        if leaf.grad is not None:
            self.output.copy_(leaf.grad)

    def rehearse(self) -> None:
        """Builds attention's tables and loads every kernel, neither of which may happen during a capture."""
        self.forward()
        if self.has_backward:
            self.backward()
        self._stand_ins.keep_gradients()


class _StandIns:
    """Aliases of the trained tensors, whose own accumulators belong to a stream that cannot be captured."""

    def __init__(self) -> None:
        self._pairs: list[tuple[Tensor, Tensor, RemovableHandle]] = []

    def keep_gradients(self) -> None:
        """Until this call they are dropped."""
        for alias, trained, dropping in self._pairs:
            dropping.remove()
            alias.register_post_accumulate_grad_hook(partial(_move_gradient, total=vars(trained)["main_grad"]))

    def within(self, adapter: AdapterWeights, modules: Sequence[nn.Module]) -> AdapterWeights:
        weights = AdapterWeights()
        for module in modules:
            if site := adapter.lora.get(module):
                factors = tuple(replace(pair, a=self._of(pair.a), b=self._of(pair.b)) for pair in site.factors)
                weights.lora[module] = replace(site, factors=factors)
            for name, base in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
                copies = [Replacement(base, None), *adapter.replacements.get((module, name), ())]
                weights.replacements[module, name] = [replace(copy, values=self._of(copy.values)) for copy in copies]
        return weights

    def _of(self, tensor: Tensor) -> Tensor:
        if not (tensor.requires_grad and torch.is_grad_enabled()):
            return tensor
        alias = tensor.detach().requires_grad_()
        self._pairs.append((alias, tensor, alias.register_post_accumulate_grad_hook(_move_gradient)))
        return alias


def _move_gradient(alias: Any, total: Tensor | None = None) -> None:
    if total is not None:
        total.add_(alias.grad)
    alias.grad = None


class Replay:
    """Its backward pass must follow its forward pass before any other graph of the same memory runs."""

    def __init__(
        self, layers: Layers, modules: Sequence[nn.Module], hidden: Tensor, context: TokenContext, memory: GraphMemory
    ) -> None:
        self._fixed = fixed = _FixedPasses(layers, modules, hidden, context)
        memory.warm_up(fixed.rehearse)
        self._forward = memory.capture(fixed.forward)
        self._backward = memory.capture(fixed.backward) if fixed.has_backward else None

    def __call__(self, hidden: Tensor, context: TokenContext) -> Tensor:
        self._fixed.context.layout.refill(context.layout)
        for kind, tables in context.rotary.items():
            for own, new in zip(self._fixed.context.rotary[kind], tables, strict=True):
                own.copy_(new)
        # The weights are no inputs of the node, so an empty tensor asks for its backward pass.
        anchor = torch.empty(0, requires_grad=self._backward is not None)
        return _Replayed.apply(hidden, anchor, self._fixed, self._forward, self._backward)


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, _: Tensor, fixed: _FixedPasses, forward: Pass, backward: Pass) -> Tensor:
        ctx.fixed, ctx.run = fixed, backward
        fixed.input.copy_(hidden)
        forward()
        return fixed.output.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ctx.fixed.output.copy_(grad)
        ctx.run()
        return ctx.fixed.output.clone() if ctx.needs_input_grad[0] else None, None, None, None, None
