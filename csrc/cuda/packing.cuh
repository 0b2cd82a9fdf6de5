// Moves rows between padded, packed and selected order. No index, however wrong, is followed out of bounds.
#pragma once

#include "common.cuh"

namespace twinkle {

// How many of the ascending values are at most `limit`.
template <class T>
__device__ Index count_up_to(const Array& sorted, Index limit) {
  Index low = 0, high = sorted.width;
  while (low < high) {
    const Index middle = (low + high) / 2;
    if (sorted.at<T>(middle) <= limit) low = middle + 1;
    else high = middle;
  }
  return low;
}

struct Place {
  Index segment, position;
};

// Filler, past the last boundary, is at position 0 of segment -1.
__device__ inline Place place_of(const Array& boundaries, Index token) {
  const Index segment = count_up_to<int32_t>(boundaries, token) - 1;
  if (segment < 0 || segment == boundaries.width - 1) return {-1, 0};
  return {segment, token - boundaries.at<int32_t>(segment)};
}

// One block. Each thread sums a stretch of lengths, and starts from the total of the stretches before it.
__global__ void boundaries_kernel(Array lengths, Array boundaries) {
  __shared__ Index totals[kThreads];
  const Index stretch = (lengths.width + kThreads - 1) / kThreads, begin = threadIdx.x * stretch;
  const Index end = begin + stretch < lengths.width ? begin + stretch : lengths.width;
  Index total = 0;
  for (Index i = begin; i < end; ++i) total += lengths.at<int64_t>(i);
  totals[threadIdx.x] = total;
  __syncthreads();
  total = 0;
  for (unsigned thread = 0; thread < threadIdx.x; ++thread) total += totals[thread];
  if (threadIdx.x == 0) boundaries.at<int32_t>(0) = 0;
  for (Index i = begin; i < end; ++i) {
    total += lengths.at<int64_t>(i);
    boundaries.at<int32_t>(i + 1) = static_cast<int32_t>(total);
  }
}

__global__ void positions_kernel(RowTeams teams, Array boundaries, Array positions, Array segments) {
  teams.for_rows([&](Index token) {
    const Place place = place_of(boundaries, token);
    positions.at<int64_t>(token) = place.position;
    segments.at<int64_t>(token) = place.segment;
  });
}

enum class Copy { gather, pack, pad };

// Where a row of the output comes from, as [segment, position] of the input. `index` is the rows or the boundaries.
__device__ inline Place source_of(Copy copy, const Array& index, Index longest, Index row) {
  if (copy == Copy::gather) return {0, index.at<int64_t>(row)};
  if (copy == Copy::pack) return place_of(index, row);
  const Index segment = row / longest, token = index.at<int32_t>(segment) + row % longest;
  return {0, token < index.at<int32_t>(segment + 1) ? token : -1};
}

template <class V>
__global__ void copy_rows_kernel(RowTeams teams, Copy copy, Array in, Array index, Index longest, uint64_t fill_bits,
                                 Array out) {
  V fill;
  for (auto& value : fill.values) value = static_cast<typename V::Element>(fill_bits);
  teams.for_rows([&](Index row) {
    const Place from = source_of(copy, index, longest, row);
    const bool exists = from.segment >= 0 && from.segment < in.outer && from.position >= 0 && from.position < in.rows;
    teams.for_columns<V>(out.width, [&](Index column) {
      vector_at<V>(out, row, column) = exists ? vector_at<V>(in, from.position, column, from.segment) : fill;
    });
  });
}

// Elements are moved as bits, so only their size matters.
inline cudaError_t copy_rows(Queue queue, Copy copy, Array in, Array index, Index longest, uint64_t fill_bits,
                             Array out) {
  const bool whole_vectors = in.has_whole_vectors() && out.has_whole_vectors();
  const auto run = [&](auto vector) {
    using V = decltype(vector);
    const RowTeams teams(out.rows, out.width / V::kCount);
    return launch(copy_rows_kernel<V>, queue, teams.blocks(), teams, copy, in, index, longest, fill_bits, out);
  };
  if (out.element_size == 1) return with_vector_of<uint8_t>(whole_vectors, run);
  if (out.element_size == 2) return with_vector_of<uint16_t>(whole_vectors, run);
  if (out.element_size == 4) return with_vector_of<uint32_t>(whole_vectors, run);
  if (out.element_size == 8) return with_vector_of<uint64_t>(whole_vectors, run);
  return cudaErrorInvalidValue;
}

// Each output row looks up its sources among the sorted targets. Without atomics, sums are in fp32 and repeatable.
template <class V>
__global__ void scatter_rows_kernel(RowTeams teams, Array in, Array sorted_rows, Array order, Array out) {
  teams.for_rows([&](Index row) {
    const Index begin = count_up_to<int64_t>(sorted_rows, row - 1), end = count_up_to<int64_t>(sorted_rows, row);
    teams.for_columns<V>(out.width, [&](Index column) {
      float sums[V::kCount] = {};
      for (Index source = begin; source < end; ++source) {
        const V part = vector_at<V>(in, order.at<int64_t>(source), column);
        for (int i = 0; i < V::kCount; ++i) sums[i] += static_cast<float>(part.values[i]);
      }
      V result;
      for (int i = 0; i < V::kCount; ++i) result.values[i] = static_cast<typename V::Element>(sums[i]);
      vector_at<V>(out, row, column) = result;
    });
  });
}

}  // namespace twinkle
