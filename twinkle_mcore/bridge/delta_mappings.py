"""The layouts of a gated delta layer, and of the gated attention that goes with it."""

from collections.abc import Sequence
from itertools import accumulate

from twinkle_mcore.bridge.mappings import ColumnParallel, Cut, HeadNorm, Kind, Mapping, RowParallel, own_runs, when
from twinkle_mcore.bridge.tiles import Part, Run
from twinkle_mcore.layers.gated_delta import GatedDelta
from twinkle_mcore.layers.options import LayerOptions


class _Sections(Mapping):
    """A rank stacks its heads of q, k and v, which share the first tensor, and then those of each further tensor."""

    def parts(self, names: Sequence[str], cut: Cut) -> list[Part]:
        sizes = next(mixer for mixer in cut.config.options.mixers if isinstance(mixer, GatedDelta))
        heights = sizes.sections(sizes.key_heads // cut.tp_size)
        starts = list(accumulate(heights, initial=0))
        parts = []
        for name, own in zip(names, [(0, 1, 2), (3,), (4,), (5,)], strict=False):
            first = starts[own[0]]
            runs = (
                Run((starts[i] - first) * cut.tp_size + heights[i] * cut.tp_rank, starts[i], heights[i]) for i in own
            )
            parts.append(Part(name, (sum(heights[i] for i in own) * cut.tp_size, *cut.shape[1:]), tuple(runs)))
        return parts


class _Convolution(_Sections):
    kind = Kind.OTHER


class _PerHead(ColumnParallel):
    kind = Kind.OTHER
    names_tensors = True


class _GatedNorm(HeadNorm):
    plain_gain = True


class GatedQKV(Mapping):
    """Hugging Face puts each head's gate after its query. Megatron's rows run q, gates, k, v in each query group."""

    def parts(self, names: Sequence[str], cut: Cut) -> list[Part]:
        groups, width = cut.config.num_query_groups, cut.config.kv_channels
        queries = cut.config.num_attention_heads // groups
        # Where in its group each head-sized block of the three tensors goes.
        slots = [half * queries + head for head in range(queries) for half in (0, 1)], [2 * queries], [2 * queries + 1]
        parts = []
        for name, own in zip(names, slots, strict=True):
            blocks = [group * (2 * queries + 2) + slot for group in range(groups) for slot in own]
            runs = [Run(index * width, block * width, width) for index, block in enumerate(blocks)]
            parts.append(Part(name, (len(blocks) * width, *cut.shape[1:]), own_runs(runs, cut)))
        return parts


def is_gated_delta(options: LayerOptions, layer: int) -> bool:
    return isinstance(options.mixer(layer), GatedDelta)


def gated_delta_mappings(module: str) -> tuple[Mapping, ...]:
    """For the Hugging Face module of that name, in the layers that have one."""
    return when(
        is_gated_delta,
        _Sections("self_attention.in_proj", *(f"{module}.in_proj_{name}" for name in ("qkv", "z", "b", "a"))),
        _Convolution("self_attention.conv1d", f"{module}.conv1d"),
        _PerHead("self_attention.A_log", f"{module}.A_log"),
        _PerHead("self_attention.dt_bias", f"{module}.dt_bias"),
        _GatedNorm("self_attention.out_norm", f"{module}.norm"),
        RowParallel("self_attention.out_proj", f"{module}.out_proj"),
    )
