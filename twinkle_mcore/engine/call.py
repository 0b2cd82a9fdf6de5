"""One collective call: agree on the samples, run them, and hand each rank its results."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from twinkle_mcore.bridge.backbone import Backbone
from twinkle_mcore.engine import scoring
from twinkle_mcore.engine.batch import PackedBatch, pack
from twinkle_mcore.engine.distillation import states_by_sample, with_teacher_states
from twinkle_mcore.engine.expert_balance import AuxiliaryLoss, new_ledger, summed_over_ranks
from twinkle_mcore.engine.flops import TrainingFlops
from twinkle_mcore.engine.loss_inputs import LossKeywords
from twinkle_mcore.engine.planner import Plan
from twinkle_mcore.engine.replays import Replays
from twinkle_mcore.engine.routing import Routing
from twinkle_mcore.engine.samples import Sample
from twinkle_mcore.engine.schedule import run_schedule
from twinkle_mcore.engine.scoring import SampleResult, Totals
from twinkle_mcore.engine.stacked_factors import StackedFactors
from twinkle_mcore.engine.units import Sharing, Unit, units_of
from twinkle_mcore.layers.adapter import AdapterWeights
from twinkle_mcore.layers.context import TokenContext
from twinkle_mcore.layers.head import HeadOptions, Scores
from twinkle_mcore.layers.model import PackedModel
from twinkle_mcore.layers.router_ledger import RouterLedger
from twinkle_mcore.runtime.mesh import DeviceMesh
from twinkle_mcore.runtime.messages import Failure, gather_values, value_from
from twinkle_mcore.runtime.seeds import derive_seed
from twinkle_mcore.runtime.watchdog import note_progress


class Summary(NamedTuple):
    """What each rank tells the others about its samples."""

    lengths: list[int]
    checksum: int
    labels: int
    looks_unshifted: bool
    units: list[Unit]

    @classmethod
    def of(cls, samples: Sequence[Sample], unit_size: int, sharing: Sharing | None) -> "Summary":
        checksum = 0
        for sample in samples:
            for values in (sample.input_ids, sample.positions, sample.label_rows, sample.targets):
                checksum = zlib.crc32(values.tobytes(), checksum)
        labels = sum(len(sample.targets) for sample in samples)
        unshifted, units = all(map(Sample.looks_unshifted, samples)), units_of(samples, unit_size, sharing)
        return cls([len(sample) for sample in samples], checksum, labels, unshifted, units)


def by_data_rank(summaries: Sequence[Summary], mesh: DeviceMesh) -> list[Summary]:
    first_ranks: dict[int, int] = {}
    for rank, summary in enumerate(summaries):
        peer = first_ranks.setdefault(mesh.data_rank_of(rank), rank)
        if summary != summaries[peer]:
            raise ValueError(
                f"Ranks {peer} and {rank} hold one copy of the model between them, but were given different inputs. "
                "Split batches by `mesh.data_rank`, as twinkle_mcore's DataLoader does."
            )
    return [summaries[first_ranks[data_rank]] for data_rank in range(mesh.data_world_size)]


@dataclass(frozen=True)
class PassOptions:
    adapter: AdapterWeights
    head: HeadOptions
    dropout_seed: int | None
    return_logits: bool
    flops: TrainingFlops
    sharing: Sharing | None
    auxiliary_loss: AuxiliaryLoss | None = None
    replays: Replays | None = None


class Call:
    def __init__(self, backbone: Backbone, plan: Plan, samples: list[Sample], options: PassOptions) -> None:
        self._backbone, self._options, self._micro_batches = backbone, options, plan.micro_batches
        self.predicts = options.head.predictions
        self._routing = Routing(plan, backbone.groups.host_data)
        self._running = self._routing.to_runners(samples)
        self._batches: list[PackedBatch] = []
        self._ledgers: list[RouterLedger | None] = []
        self._stacked: StackedFactors | None = None
        self.expert_sums: np.ndarray | None = None  # of `summed_over_ranks`, after `results`
        self._outputs: dict[int, dict[str, Tensor]] = {}
        self._host_logits: dict[int, np.ndarray] = {}
        self._host_states: dict[int, np.ndarray] = {}  # by sample
        self._sums: dict[int, Tensor] = {}
        self._graphs: list[tuple[Tensor, dict[str, Tensor]]] = []
        self._losses: list[Tensor] = []
        self._error: Exception | None = None

    def run(self, loss: Callable[..., Any], keywords: LossKeywords, loss_scale: float | None) -> None:
        """Forward and loss for every micro-batch, and backward unless `loss_scale` is None."""
        entries = self._routing.to_runners(keywords.by_sample)

        def scaled_loss(index: int, scores: Scores) -> Tensor:
            value = self._loss(index, *self._outputs_of(index, scores), loss, keywords, entries)
            return value * (loss_scale or 1.0)

        def tokens_in(index: int) -> int:
            return len(self._packed(index).input_ids)

        count, trains = len(self._micro_batches), loss_scale is not None
        self._stack_factors(trains)
        try:
            run_schedule(self._backbone, count, tokens_in, self._forward, scaled_loss, backward=trains)
            self._unstack_gradients()
        finally:
            self._backbone.release_gathered()

    def forward_keeping_graphs(self) -> None:
        (chunk,) = self._backbone.chunks
        self._stack_factors(trains=True)
        with torch.enable_grad():
            self._graphs = [self._outputs_of(i, self._forward(i, chunk)) for i in range(len(self._micro_batches))]
        self._backbone.release_gathered()

    def apply_loss(self, loss: Callable[..., Any], keywords: LossKeywords) -> None:
        entries = self._routing.to_runners(keywords.by_sample)
        with torch.enable_grad():
            self._losses = [self._loss(i, *graph, loss, keywords, entries) for i, graph in enumerate(self._graphs)]

    def backward(self, loss_scale: float) -> None:
        self._graphs = []
        while self._losses:
            loss = self._losses.pop()
            loss.backward(torch.full_like(loss, loss_scale))
        self._unstack_gradients()
        self._backbone.release_gathered()

    def _stack_factors(self, trains: bool) -> None:
        if self._options.replays is None:  # a graph reads the factors where they lie
            self._stacked = StackedFactors(self._options.adapter, trains)

    def _unstack_gradients(self) -> None:
        if self._stacked is not None:
            self._stacked.add_gradients()
            self._stacked = None

    def _packed(self, index: int) -> PackedBatch:
        """Packed when it is first needed, by when the device has the earlier micro-batches to work on."""
        backbone, options = self._backbone, self._options
        rope_class = options.sharing.rope_class if options.sharing else None
        for items in self._micro_batches[len(self._batches) : index + 1]:
            samples = [self._running[item] for item in items]
            self._batches.append(pack(samples, backbone.mesh, backbone.device, rope_class, options.replays is not None))
            self._ledgers.append(new_ledger(self._batches[-1], backbone, options.auxiliary_loss))
        return self._batches[index]

    def _forward(self, index: int, chunk: PackedModel) -> Any:
        note_progress()
        batch, mesh, seed = self._packed(index), self._backbone.mesh, self._options.dropout_seed
        context = TokenContext(
            layout=batch.layout,
            tree=batch.tree,
            gathered_places=batch.gathered_places,
            rotary=self._backbone.rotary.tables(batch.positions, batch.segments, batch.segment_extents),
            ledger=self._ledgers[index],
            adapter=self._stacked.weights if self._stacked else self._options.adapter,
            dropout_seed=None if seed is None else derive_seed(seed, index, mesh.data_rank, mesh.cp_rank),
        )
        head = with_teacher_states(self._options.head, batch) if chunk.post_process else self._options.head
        return chunk(batch.input_ids, batch.label_rows, batch.targets, context, head, self._options.replays)

    def _outputs_of(self, index: int, scores: Scores) -> tuple[Tensor, dict[str, Tensor]]:
        outputs = scoring.whole_sample_outputs(self._batches[index], scores, self._backbone.groups.cp)
        self._outputs[index] = {name: outputs[name].detach() for name in ("logps", "predictions") if name in outputs}
        if self._options.return_logits and "logits" in outputs:
            self._host_logits[index] = outputs["logits"].numpy(force=True)  # now, or they would pile up on the device
        if scores.states is not None:
            states = states_by_sample(self._batches[index], scores.states, self._backbone.groups.cp)
            self._host_states.update(zip(self._micro_batches[index], states, strict=True))
        return scoring.zero_loss(scores), outputs

    def _loss(
        self,
        index: int,
        zero: Tensor,
        outputs: Mapping[str, Tensor],
        loss: Callable[..., Any],
        keywords: LossKeywords,
        entries: list[Any],
    ) -> Tensor:
        batch = self._batches[index]
        if self._error is not None or not any(len(sample.targets) for sample in batch.samples):
            return zero
        try:
            own = keywords.joined([entries[item] for item in self._micro_batches[index]], self._backbone.device)
            value, count = scoring.summed_loss(loss, batch, outputs, own)
        except Exception as error:
            # The other ranks are waiting for this one's backward pass, so the error is raised when the call ends.
            self._error = error
            return zero
        self._sums[index] = torch.stack([value.detach(), count])
        return zero + value

    def results(self) -> tuple[Totals, list[SampleResult]]:
        """The totals over all data ranks, and the results of the samples that this rank passed."""
        groups, mesh = self._backbone.groups, self._backbone.mesh
        keys = [(index, name) for index, outputs in self._outputs.items() for name in outputs]
        tensors = [*(self._outputs[index][name] for index, name in keys), *self._sums.values()]
        if ledgers := [ledger for ledger in self._ledgers if ledger is not None]:
            *host, self.expert_sums = scoring.to_host([*tensors, summed_over_ranks(ledgers, self._backbone)])
        else:
            host = scoring.to_host(tensors)
        arrays = dict(zip(keys, host, strict=False))
        results: dict[int, SampleResult] = {}
        for index, outputs in self._outputs.items():
            own = {name: arrays[index, name] for name in outputs}
            if index in self._host_logits:
                own["logits"] = self._host_logits[index]
            for row, item in enumerate(self._micro_batches[index]):
                result = scoring.sample_result(self._batches[index].samples[row], row, own)
                results[item] = result._replace(states=self._host_states.get(item))
        speaks = mesh.tp_rank == mesh.cp_rank == 0 and mesh.pp_rank == mesh.pp_world_size - 1
        totals = self._agree_on_totals(self._own_totals(host[len(keys) :]) if speaks else Totals())
        results = value_from(mesh.pp_world_size - 1, results, groups.host_pp)
        return totals, self._routing.to_homes([results[item] for item in range(len(results))])

    def _own_totals(self, sums: Sequence[Any]) -> Totals:
        samples = [sample for batch in self._batches for sample in batch.samples]
        loss, units = (sum(float(pair[side]) for pair in sums) for side in (0, 1))
        labels = sum(len(sample.targets) for sample in samples)
        spans, tokens = [span for batch in self._batches for span in batch.stream.spans()], sum(map(len, samples))
        shared = tokens - sum(length for _, length in spans)
        return Totals(loss, units, len(samples), tokens, labels, self._options.flops(spans, labels), shared)

    def _agree_on_totals(self, own: Totals) -> Totals:
        error, self._error = self._error, None
        reports = gather_values((own, Failure.of(error) if error else None), self._backbone.groups.host_world)
        if error is not None:
            raise error
        for _, failure in reports:
            if failure is not None:
                raise failure.exception()
        return sum((totals for totals, _ in reports), Totals())
