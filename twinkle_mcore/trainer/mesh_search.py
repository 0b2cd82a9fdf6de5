"""Rank the meshes of a job from a model's config: which fit, and which should be quickest."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from twinkle_mcore.engine.flops import TrainingFlops
from twinkle_mcore.engine.inventory import Count, Inventory
from twinkle_mcore.engine.memory.estimate import Footprint, MemoryEstimate, Setup
from twinkle_mcore.engine.memory.policy import Limits, usable_bytes
from twinkle_mcore.engine.planner import Bounds, plan_call
from twinkle_mcore.engine.units import Unit
from twinkle_mcore.runtime.mesh import DeviceMesh

# Round figures for a current data-centre GPU. Only their ratios matter, and only to the order of the meshes.
_FLOPS, _BYTES_IN_A_NODE, _BYTES_BETWEEN_NODES, _BYTES_TO_THE_HOST = 400e12, 200e9, 40e9, 20e9
_BYTES_ON_THE_DEVICE, _SECONDS_TO_START_A_LAYER = 2e12, 2e-4
_FEWEST_TOKENS_PER_CP_RANK = 1024


@dataclass(frozen=True, kw_only=True)
class Workload:
    inventory: Inventory
    seq_len: int
    batch_size: int
    device_bytes: float
    devices_per_node: int = 8
    device_type: str = "cuda"
    itemsize: int = 2
    offload: bool = False

    @functools.cached_property
    def sample_flops(self) -> tuple[float, float]:
        """Of one sample in all the layers, and in the head."""
        flops = TrainingFlops(self.inventory)
        return flops([(0, self.seq_len)], 0), flops([], self.seq_len)


class Candidate:
    """What the engine would do with the workload on this mesh."""

    def __init__(self, work: Workload, mesh: DeviceMesh) -> None:
        setup = Setup(mesh=mesh, device_type=work.device_type, itemsize=work.itemsize, offload=work.offload)
        estimate = MemoryEstimate(setup, work.inventory, [work.inventory])
        limits = Limits(estimate, work.device_bytes)
        self._work, self.mesh, self._rows = work, mesh, work.batch_size // mesh.data_world_size
        plan = plan_call([[Unit(work.seq_len)] * self._rows], mesh, Bounds(limits.token_budget))
        self.tokens, self.micro_batches = plan.most_tokens, len(plan.micro_batches)
        self.recompute = limits.recomputes(self.tokens)
        self.memory: Footprint = estimate.peak(self.tokens, self.recompute)
        self.fits = self.memory.total <= usable_bytes(work.device_bytes)

    def cost(self) -> float:
        """A step's arithmetic, traffic and pipeline bubble, as if none of them overlapped."""
        work, mesh, passes = self._work, self.mesh, 3 if self.recompute else 2
        stages, layers = mesh.pp_world_size, len(work.inventory.layers)
        in_layers, in_head = work.sample_flops
        if self.recompute:
            in_layers *= 3 / 2 if work.inventory.is_lora else 4 / 3
        busiest = max(-(-layers // stages) * in_layers / layers, layers // stages * in_layers / layers + in_head)
        arithmetic = busiest * work.batch_size * stages / mesh.world_size / _FLOPS
        blocks = [*work.inventory.layer_blocks(), work.inventory.head]
        weights = Count.total(block.weights for block in blocks).on_rank(mesh) / stages
        trained = Count.total(block.trained for block in blocks).on_rank(mesh) / stages
        # However few tokens a micro-batch has, it starts each layer, reads its weights and adds to its fp32 gradients.
        touched = passes * work.itemsize * weights + 8 * trained
        fixed = touched / _BYTES_ON_THE_DEVICE + passes * _SECONDS_TO_START_A_LAYER * layers / stages
        busy = arithmetic + fixed * self.micro_batches + passes * self._activation_traffic()
        return busy * (1 + (stages - 1) / self.micro_batches) + self._weight_traffic(passes, weights, trained)

    def _activation_traffic(self) -> float:
        """Seconds in one pass over a stage."""
        work, mesh, architecture = self._work, self.mesh, self._work.inventory.architecture
        tp, cp, hidden = mesh.tp_world_size, mesh.cp_world_size, architecture.config.hidden_size
        experts, ep, etp = architecture.options.experts, mesh.ep_world_size, mesh.etp_world_size
        seconds = 0.0
        for layer in work.inventory.layers:
            reduced_blocks = 1 + bool(layer.mlp.widening.channels)
            seconds += self._send(2 * reduced_blocks * hidden, tp, tp)
            seconds += self._send(cp * work.inventory.key_value_channels(layer.mixer) / tp, cp, tp * cp)
            if experts and layer.has_experts:
                routed = 2 * experts.per_token * hidden / tp
                seconds += self._send(routed, ep, ep * etp) + self._send(routed * etp, etp, etp)
        return seconds / mesh.pp_world_size * work.itemsize * self._rows * work.seq_len / cp

    def _weight_traffic(self, passes: int, weights: float, trained: float) -> float:
        work, mesh = self._work, self.mesh
        stage, fsdp = mesh.world_size // mesh.pp_world_size, mesh.fsdp_world_size
        replicas, gathered = stage // mesh.tp_world_size, 0.0
        if fsdp > 1:
            gathered = passes * work.itemsize * weights
            if not work.inventory.is_lora:  # each micro-batch's gradients are summed at once
                gathered, trained, replicas = gathered + 4 * trained, trained / fsdp, replicas // fsdp
        span = stage if work.inventory.architecture.options.experts else stage // mesh.dp_world_size
        per_step = (4 + work.itemsize) * trained
        to_host = work.offload * per_step / (1 if fsdp > 1 else replicas) / _BYTES_TO_THE_HOST
        return self._send(gathered * self.micro_batches, fsdp, span) + self._send(per_step, replicas, stage) + to_host

    def _send(self, size: float, ranks: int, span: int) -> float:
        """Seconds for a collective between `ranks` that lie among `span` neighbours."""
        rate = _BYTES_IN_A_NODE if span <= self._work.devices_per_node else _BYTES_BETWEEN_NODES
        return size * (ranks - 1) / ranks / rate


def meshes(work: Workload, devices: int) -> Iterator[DeviceMesh]:
    """Those that the model and the batch can be cut for. TP stays inside a node, and FSDP takes a node or all."""
    architecture, node = work.inventory.architecture, work.devices_per_node
    for tp, pp, cp in product(_divisors(devices), repeat=3):
        data, rest = divmod(devices, tp * pp * cp)
        too_short = cp > 1 and work.seq_len < cp * _FEWEST_TOKENS_PER_CP_RANK
        if rest or too_short or tp > node or work.batch_size % data:
            continue
        fsdp_sizes = [size for size in _divisors(data) if size in (1, data, node // (tp * cp))]
        ep_sizes = _divisors(devices // pp) if architecture.options.experts else [1]
        for fsdp, ep, etp in product(fsdp_sizes, ep_sizes, sorted({1, tp})):
            sizes = {"tp_size": tp, "pp_size": pp, "cp_size": cp, "fsdp_size": fsdp, "ep_size": ep, "etp_size": etp}
            with contextlib.suppress(ValueError):
                mesh = DeviceMesh.from_sizes(dp_size=data // fsdp, sequence_parallel=tp > 1, device_type=None, **sizes)
                architecture.check_mesh(mesh)
                yield mesh


def _divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]
