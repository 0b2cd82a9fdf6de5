"""The layouts of stacked experts, which are cut between the EP ranks and then between the expert TP ranks.

PEFT gives such a tensor one A [experts x rank, in] and one B [out, rank x experts]. B is held as
[out, rank, experts], in which a rank's experts are a run of columns.
"""

from collections.abc import Sequence

from twinkle_mcore.bridge.mappings import Cut, Factor, Kind, Mapping, Replicated, when
from twinkle_mcore.bridge.tiles import Part, Run
from twinkle_mcore.layers.options import LayerOptions


class _Experts(Mapping):
    kind = Kind.EXPERTS
    names_tensors = True

    @staticmethod
    def _a(base: Part, cut: Cut, rank: int, name: str, whole_in_group: bool) -> Factor:
        experts, _, inputs = base.shape
        rows = len(cut.experts) * rank
        part = Part(name, (experts * rank, inputs), (Run(cut.experts.start * rank, 0, rows),), base.first_column)
        return Factor((rows, cut.shape[1]), part, whole_in_group, whole_in_group)

    @staticmethod
    def _b(base: Part, cut: Cut, rank: int, name: str, outputs: Sequence[Run], whole_in_group: bool) -> Factor:
        runs = tuple(Run(*(rank * number for number in run)) for run in outputs)
        part = Part(name, (base.shape[1], rank, base.shape[0]), runs, cut.experts.start)
        return Factor((sum(run.rows for run in runs), len(cut.experts)), part, whole_in_group, whole_in_group)


class ExpertsGateUp(_Experts):
    """[experts, gate and up, hidden]. A rank stacks its share of an expert's gate and of its up."""

    def parts(self, names: Sequence[str], cut: Cut) -> list[Part]:
        own_height = cut.shape[0] // len(cut.experts)
        height = own_height * cut.tp_size
        runs = [Run(cut.experts.start * height, 0, cut.shape[0])]
        if cut.tp_size > 1:
            runs = [
                Run(expert * height + run.source_row, index * own_height + run.local_row, run.rows)
                for index, expert in enumerate(cut.experts)
                for run in self._outputs(cut)
            ]
        return [Part(names[0], (cut.config.num_moe_experts, height, cut.shape[1]), tuple(runs))]

    def factors(self, base: Part, cut: Cut, rank: int, a: str, b: str) -> tuple[Factor, Factor]:
        return self._a(base, cut, rank, a, True), self._b(base, cut, rank, b, self._outputs(cut), False)

    @staticmethod
    def _outputs(cut: Cut) -> list[Run]:
        share = cut.shape[0] // len(cut.experts) // 2
        return [Run((half * cut.tp_size + cut.tp_rank) * share, half * share, share) for half in (0, 1)]


class ExpertsDown(_Experts):
    """[experts, hidden, width]."""

    def parts(self, names: Sequence[str], cut: Cut) -> list[Part]:
        (rows, columns), hidden = cut.shape, cut.config.hidden_size
        shape = (cut.config.num_moe_experts, hidden, columns * cut.tp_size)
        return [Part(names[0], shape, (Run(cut.experts.start * hidden, 0, rows),), columns * cut.tp_rank)]

    def factors(self, base: Part, cut: Cut, rank: int, a: str, b: str) -> tuple[Factor, Factor]:
        return self._a(base, cut, rank, a, False), self._b(base, cut, rank, b, [Run(0, 0, base.shape[1])], True)


def expert_mappings(router: str, experts: str) -> tuple[Mapping, ...]:
    """For the Hugging Face modules of those names, in the layers that have experts."""
    return when(
        LayerOptions.has_experts,
        Replicated("mlp.router", router),
        ExpertsGateUp("mlp.experts.linear_fc1.weight", f"{experts}.gate_up_proj"),
        ExpertsDown("mlp.experts.linear_fc2.weight", f"{experts}.down_proj"),
    )
