// twinkle_kernels._cuda: a C library that links neither libtorch nor Python, and needs no driver until a launch.
// Shapes and dtypes are not checked again: only twinkle_kernels.backends.cuda may call these functions.
#include "linear_logprobs.cuh"
#include "packing.cuh"

using namespace twinkle;

extern "C" {

const char* twinkle_error_text(cudaError_t error) { return cudaGetErrorString(error); }

cudaError_t twinkle_boundaries(Queue queue, Array lengths, Array boundaries) {
  return launch(boundaries_kernel, queue, 1, lengths, boundaries);
}

cudaError_t twinkle_positions(Queue queue, Array boundaries, Array positions, Array segments) {
  const RowTeams teams(positions.width, 1);
  return launch(positions_kernel, queue, teams.blocks(), teams, boundaries, positions, segments);
}

cudaError_t twinkle_pack(Queue queue, Array padded, Array boundaries, Array out) {
  return copy_rows(queue, Copy::pack, padded, boundaries, 0, 0, out);
}

cudaError_t twinkle_pad(Queue queue, Array packed, Array boundaries, Index longest, Index fill_bits, Array out) {
  return copy_rows(queue, Copy::pad, packed, boundaries, longest, fill_bits, out);
}

cudaError_t twinkle_gather(Queue queue, Array in, Array rows, Array out) {
  return copy_rows(queue, Copy::gather, in, rows, 0, 0, out);
}

cudaError_t twinkle_scatter(Queue queue, Array in, Array sorted_rows, Array order, Array out) {
  return with_float_vector(in.type, in.has_whole_vectors() && out.has_whole_vectors(), [&](auto vector) {
    using V = decltype(vector);
    const RowTeams teams(out.rows, out.width / V::kCount);
    return launch(scatter_rows_kernel<V>, queue, teams.blocks(), teams, in, sorted_rows, order, out);
  });
}

cudaError_t twinkle_fold_tile(Queue queue, Array logits, Array labels, Index first_id, double temperature,
                              double softcap, Array peak, Array mass, Array label_score, Array moment, Array argmax,
                              Index keep_weights, Array decays) {
  const Tile tile{logits, labels, first_id, {temperature, softcap}};
  const SoftmaxState state{peak, mass, label_score, moment, argmax};
  return with_float_vector(logits.type, logits.has_whole_vectors(), [&](auto vector) {
    return launch(fold_tile_kernel<decltype(vector)>, queue, logits.rows, tile, state, keep_weights != 0, decays);
  });
}

cudaError_t twinkle_differentiate_tile(Queue queue, Array logits, Array labels, Index first_id, double temperature,
                                       double softcap, Array peak, Array constant, Array linear, Array at_label) {
  const Tile tile{logits, labels, first_id, {temperature, softcap}};
  const ScoreGradient gradient{peak, constant, linear, at_label};
  return with_float_vector(logits.type, logits.has_whole_vectors(), [&](auto vector) {
    return launch(differentiate_tile_kernel<decltype(vector)>, queue, logits.rows, tile, gradient);
  });
}

}  // extern "C"
