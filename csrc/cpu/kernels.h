// The kernels of one instruction set. Each takes the thread count first; an optional tensor may be a null Rows.
// twinkle_kernels/backends/reference says what they compute.
#pragma once

#include "attention_plan.h"
#include "common.h"

namespace twinkle {

enum class Activation { silu, gelu, gelu_tanh };

using DropoutMask = std::pair<double, uint64_t>;  // probability, seed
using OptionalMask = std::optional<DropoutMask>;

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
  void (*attention_forward)(int, const AttentionProblem&, In q, In k, In v, Out out, Out log2_mass);
  void (*attention_backward)(int, const AttentionProblem&, In q, In k, In v, In out, In log2_mass, In grad_out,
                             Out grad_q, Out grad_k, Out grad_v);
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
