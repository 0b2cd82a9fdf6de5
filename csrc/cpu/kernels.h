// The kernels of one instruction set. Each takes the thread count first; an optional tensor may be a null Rows.
// twinkle_kernels/backends/reference says what they compute.
#pragma once

#include "attention_plan.h"
#include "common.h"

namespace twinkle {

enum class Activation { silu, gelu, gelu_tanh };

using DropoutMask = std::pair<double, uint64_t>;  // probability, seed
using OptionalMask = std::optional<DropoutMask>;

// Its index in the stream's tree, its first and end token, and its parent's index in the family, or -1.
using DeltaSegment = std::tuple<Index, Index, Index, Index>;
using DeltaFamily = std::vector<DeltaSegment>;  // A root, then its descendants.
using DeltaFamilies = std::vector<DeltaFamily>;

using In = const Rows&;
using Out = const Rows&;

struct Kernels {
  void (*rms_norm_forward)(int, In x, In residual, In weight, float eps, Out normed, Out stream);
  void (*rms_norm_backward)(int, In grad_normed, In grad_stream, In stream, In weight, float eps, Out grad_total,
                            Out grad_weight_by_thread);
  void (*gated_forward)(int, In x, Activation, Out out);
  void (*gated_backward)(int, In grad, In x, Activation, Out grad_x);
  void (*rope)(int, In x, In cos, In sin, float direction, Out out);
  void (*lora_project)(int, In wide, In basis, float scale, OptionalMask, Out low);
  void (*lora_expand)(int, In low, In basis, OptionalMask, Out wide);
  void (*lora_correlate)(int, In low, In wide, OptionalMask, Out basis);
  void (*fold_tile)(int, Out logits, In labels, Index first_id, float temperature, std::optional<float> softcap,
                    Out peak, Out mass, Out label_score, Out moment, Out argmax, bool keep_weights, Out decay);
  void (*differentiate_tile)(int, Out logits, In labels, Index first_id, float temperature,
                             std::optional<float> softcap, In peak, In constant, In linear, In at_label);
  void (*accumulate)(int, Out total, In part, In decay);
  void (*attention_forward)(int, const AttentionProblem&, In q, In k, In v, Out out, Out softmax);
  void (*attention_backward)(int, const AttentionProblem&, In q, In k, In v, In out, In softmax, In grad_out,
                             Out grad_q, Out grad_k, Out grad_v);
  void (*convolve)(int, In rows, In taps, In sources, bool activate, In grad, Out out);
  void (*correlate_taps)(int, In grad_sums, In rows, In sources, Out grad_taps_by_thread);
  void (*delta_forward)(int, const DeltaFamilies&, Index key_heads, In q, In k, In v, In log_decay, In beta, In initial,
                        Out out, Out final);
  void (*delta_backward)(int, const DeltaFamilies&, Index key_heads, In q, In k, In v, In log_decay, In beta,
                         In initial, In grad_out, Out grad_q, Out grad_k, Out grad_v, Out grad_log_decay,
                         Out grad_beta);
  void (*gated_norm_forward)(int, In x, In gate, In weight, float eps, Out out);
  void (*gated_norm_backward)(int, In grad, In x, In gate, In weight, float eps, Out grad_x, Out grad_gate,
                              Out grad_weight_by_thread);
};

namespace baseline {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}

}  // namespace twinkle
