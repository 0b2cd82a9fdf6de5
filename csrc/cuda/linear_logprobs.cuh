// The softmax passes over a tile of one rank's share of the vocabulary. A block takes a row at a time.
#pragma once

#include "common.cuh"

namespace twinkle {

struct LogitTransform {
  float inverse_temperature, softcap, inverse_softcap;  // A softcap of 0 is none.

  LogitTransform(double temperature, double softcap)
      : inverse_temperature(1 / temperature), softcap(softcap), inverse_softcap(softcap ? 1 / softcap : 0) {}

  // __fmul_rn cannot fuse with the subtraction of the peak, so the peak's own exponent is exactly 0.
  __device__ float score(float logit, float* slope) const {
    *slope = inverse_temperature;
    if (softcap == 0) return __fmul_rn(logit, inverse_temperature);
    const float ratio = tanhf(logit * inverse_softcap);
    *slope *= 1 - ratio * ratio;
    return __fmul_rn(ratio * softcap, inverse_temperature);
  }
};

struct Tile {
  Array logits, labels;
  Index first_id;
  LogitTransform transform;

  __device__ Index label_column(Index row) const { return labels.at<int64_t>(row) - first_id; }

  // Calls `body(logit, column)` on this thread's share of a row, and with `overwrite` stores what it returns.
  template <class V, class Body>
  __device__ void map_row(Index row, bool overwrite, const Body& body) const {
    for (Index column = threadIdx.x * V::kCount; column < logits.width; column += kThreads * V::kCount) {
      V vector = vector_at<V>(logits, row, column);
      for (int i = 0; i < V::kCount; ++i) {
        vector.values[i] = static_cast<typename V::Element>(body(static_cast<float>(vector.values[i]), column + i));
      }
      if (overwrite) vector_at<V>(logits, row, column) = vector;
    }
  }
};

// The fields of their namesakes in twinkle_kernels/softmax_state.py.
struct SoftmaxState {
  Array peak, mass, label_score, moment, argmax;
};
struct ScoreGradient {
  Array peak, constant, linear, at_label;
};

template <class V>
__global__ void fold_tile_kernel(Tile tile, SoftmaxState state, bool keep_weights, Array decays) {
  const auto add = [](float a, float b) { return a + b; };
  for (Index row = blockIdx.x; row < tile.logits.rows; row += gridDim.x) {
    // NaNs are skipped here; they reach the result through the mass.
    float own_largest = -INFINITY, slope;
    Index best_column = 0;
    tile.map_row<V>(row, false, [&](float logit, Index column) {
      if (logit > own_largest) own_largest = logit, best_column = column;
      return logit;
    });
    const float largest = reduce_block(own_largest, [](float a, float b) { return fmaxf(a, b); });
    if (state.argmax.data) {
      const Index candidate = own_largest == largest ? best_column : tile.logits.width;
      best_column = reduce_block(candidate, [](Index a, Index b) { return a < b ? a : b; });
    }
    const float old_peak = state.peak.at<float>(row), peak = fmaxf(old_peak, tile.transform.score(largest, &slope));

    const Index label_column = tile.label_column(row);
    float mass = 0, moment = 0;
    tile.map_row<V>(row, keep_weights, [&](float logit, Index column) {
      const float score = tile.transform.score(logit, &slope), shifted = score - peak, weight = expf(shifted);
      mass += weight;
      moment += weight * shifted;
      if (column != label_column) return weight * slope;
      state.label_score.at<float>(row) = score;
      return 0.0f;
    });
    mass = reduce_block(mass, add);
    if (state.moment.data) moment = reduce_block(moment, add);
    if (threadIdx.x != 0) continue;

    const float shift = old_peak - peak, decay = expf(shift), old_mass = state.mass.at<float>(row) * decay;
    if (state.argmax.data && peak > old_peak) state.argmax.at<int64_t>(row) = tile.first_id + best_column;
    if (state.moment.data)
      state.moment.at<float>(row) = state.moment.at<float>(row) * decay + old_mass * shift + moment;
    state.mass.at<float>(row) = old_mass + mass;
    state.peak.at<float>(row) = peak;
    decays.at<float>(row) = decay;
  }
}

template <class V>
__global__ void differentiate_tile_kernel(Tile tile, ScoreGradient gradient) {
  for (Index row = blockIdx.x; row < tile.logits.rows; row += gridDim.x) {
    const float peak = gradient.peak.at<float>(row), constant = gradient.constant.at<float>(row);
    const float linear = gradient.linear.data ? gradient.linear.at<float>(row) : 0;
    const float at_label = gradient.at_label.at<float>(row);
    const Index label_column = tile.label_column(row);
    tile.map_row<V>(row, true, [&](float logit, Index column) {
      float slope;
      const float shifted = tile.transform.score(logit, &slope) - peak;
      const float factor = gradient.linear.data ? constant + linear * shifted : constant;
      return (expf(shifted) * factor + (column == label_column ? at_label : 0)) * slope;
    });
  }
}

}  // namespace twinkle
