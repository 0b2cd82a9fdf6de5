// Included once by each isa_*.cpp, inside its namespace and target, after it has defined TWINKLE_LANES.
// The files below rely on this order and include nothing themselves.
#include "simd.h"
#include "simd_math.h"
#include "small_matmul.h"

#include "ops/gated_activation.h"
#include "ops/linear_logprobs.h"
#include "ops/lora_linear.h"
#include "ops/one_token_attention.h"
#include "ops/packed_attention.h"
#include "ops/rms_norm.h"
#include "ops/rope.h"

#include "ops/causal_conv.h"
#include "ops/delta_chunk.h"
#include "ops/gated_delta_rule.h"
#include "ops/gated_rms_norm.h"

const Kernels kKernels = {
    rms_norm_forward, rms_norm_backward, gated_forward,      gated_backward,      rope,
    lora_project,     lora_expand,       lora_correlate,     fold_tile,           differentiate_tile,
    accumulate,       attention_forward, attention_backward, convolve,            correlate_taps,
    delta_forward,    delta_backward,    gated_norm_forward, gated_norm_backward,
};
