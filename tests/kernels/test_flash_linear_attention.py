"""The calls to flash-linear-attention, against a double that computes what the library documents."""

import sys
from types import ModuleType

import pytest
import torch
from hypothesis import example, given, settings

import twinkle_kernels as kernels
from tests.kernels.accuracy import assert_accurate, seeded
from tests.kernels.doubles import available_on_any_device
from tests.kernels.test_gated_delta_rule import check, make_inputs
from tests.kernels.trees import FOREST, token_by_token, trees

BACKEND = "flash_linear_attention"


class Library(ModuleType):
    def __init__(self):
        super().__init__("fla.ops.gated_delta_rule")
        self.calls, self.differentiates_states = 0, True

    def chunk_gated_delta_rule(
        self, q, k, v, g, beta, *, initial_state, output_final_state, use_qk_l2norm_in_kernel,
        cu_seqlens, cu_seqlens_cpu, chunk_indices,
    ):  # fmt: skip
        self.calls += 1
        tree = kernels.SegmentTree(cu_seqlens.diff().tolist())
        assert q.shape[:2] == (1, tree.token_count) and q.shape[3] <= 256 and use_qk_l2norm_in_kernel
        assert cu_seqlens.dtype == chunk_indices.dtype == torch.int64 and torch.equal(cu_seqlens, cu_seqlens_cpu)
        assert chunk_indices.tolist() == [[n, i] for n, size in enumerate(tree.lengths) for i in range(-(-size // 64))]
        if initial_state is not None:
            assert initial_state.dtype == torch.float32
            initial_state = initial_state if self.differentiates_states else initial_state.detach()
        out, final = token_by_token(*(x[0].float() for x in (q, k, v, g, beta)), tree, initial_state)
        return out[None].to(q.dtype), final if output_final_state else None


@pytest.fixture
def library():
    double, ours = Library(), f"twinkle_kernels.backends.{BACKEND}.gated_delta_rule"
    with available_on_any_device(BACKEND) as patch:
        patch.setitem(sys.modules, double.__name__, double)
        patch.delitem(sys.modules, ours, raising=False)
        yield double
        sys.modules.pop(ours, None)


@settings(seeded, max_examples=8)
@given(trees(lengths=(1, 3, 65)))
@example(FOREST)
def test_any_tree(library, tree):
    inputs, initial = make_inputs(tree, torch.float32, 1, 2, 4, 3), torch.randn(len(tree), 2, 4, 3)
    with kernels.use_backend(BACKEND):
        assert_accurate(lambda *x: kernels.gated_delta_rule(*x, tree), lambda *x: token_by_token(*x, tree)[0], inputs)
        results = kernels.gated_delta_rule_with_states(*inputs, tree, initial)
    torch.testing.assert_close(results, token_by_token(*inputs, tree, initial))


@pytest.mark.parametrize(
    ("parents", "width", "calls"), [([None] * 4, 8, 1), ([None, 0, None, 2], 8, 2), ([None] * 4, 257, 0)]
)
def test_one_call_for_each_level_unless_heads_are_too_wide(library, parents, width, calls):
    tree = kernels.SegmentTree([3] * 4, parents)
    with kernels.use_backend(BACKEND):
        check(tree, make_inputs(tree, torch.float32, width=width))
    assert library.calls == calls


@pytest.mark.parametrize("differentiates_states", [True, False])
def test_the_start_up_check_covers_the_hand_over(library, differentiates_states):
    library.differentiates_states = differentiates_states
    with kernels.use_backend(None):
        verdicts = kernels.explain("gated_delta_rule", "cpu", torch.float16)
    assert [v.backend for v in verdicts if v.chosen] == [BACKEND if differentiates_states else "reference"]
