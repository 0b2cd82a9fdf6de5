// What the CUDA kernels share: tensors as raw pointers, launches, and reductions over a block.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <cmath>
#include <cstdint>

namespace twinkle {

using Index = int64_t;

constexpr int kThreads = 256;
constexpr int kWarp = 32;
constexpr int kVectorBytes = 16;
constexpr Index kMaxBlocks = 1 << 16;  // Kernels stride over the rest.

enum class Type : Index { float32, bfloat16, float16, other };

// A tensor [outer, rows, width]; one with fewer dimensions has leading sizes of 1. A missing one has no data.
// This and Queue mirror the structures in twinkle_kernels/backends/cuda/native.py.
struct Array {
  void* data;
  Type type;
  Index element_size;
  Index outer, rows, width;
  Index outer_stride, row_stride, stride;

  template <class T>
  __device__ T& at(Index column) const {
    return static_cast<T*>(data)[column * stride];
  }
  template <class T>
  __device__ T* row(Index row, Index outer_index = 0) const {
    return static_cast<T*>(data) + outer_index * outer_stride + row * row_stride;
  }

  bool has_whole_vectors() const {
    const Index count = kVectorBytes / element_size;
    return stride == 1 && reinterpret_cast<uintptr_t>(data) % kVectorBytes == 0 && width % count == 0 &&
           row_stride % count == 0 && outer_stride % count == 0;
  }
};

struct Queue {
  Index device;
  cudaStream_t stream;
};

// N neighbouring elements that move in one instruction.
template <class T, int N>
struct alignas(sizeof(T) * N) Vector {
  using Element = T;
  static constexpr int kCount = N;
  T values[N];
};

// The vector that starts at `column` of a row of `array`.
template <class V>
__device__ V& vector_at(const Array& array, Index row, Index column, Index outer_index = 0) {
  return *reinterpret_cast<V*>(array.row<typename V::Element>(row, outer_index) + column * array.stride);
}

template <class T, class Body>
cudaError_t with_vector_of(bool whole_vectors, const Body& body) {
  return whole_vectors ? body(Vector<T, kVectorBytes / sizeof(T)>{}) : body(Vector<T, 1>{});
}

// Calls `body` with the widest vector of floating-point elements that can be used.
template <class Body>
cudaError_t with_float_vector(Type type, bool whole_vectors, const Body& body) {
  if (type == Type::float32) return with_vector_of<float>(whole_vectors, body);
  if (type == Type::bfloat16) return with_vector_of<__nv_bfloat16>(whole_vectors, body);
  if (type == Type::float16) return with_vector_of<__half>(whole_vectors, body);
  return cudaErrorInvalidValue;
}

template <class... Params, class... Args>
cudaError_t launch(void (*kernel)(Params...), Queue queue, Index blocks, Args... args) {
  if (blocks == 0) return cudaSuccess;
  // This library has its own copy of the runtime, in which a new thread would start on device 0.
  if (const cudaError_t error = cudaSetDevice(static_cast<int>(queue.device))) return error;
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(std::min(blocks, kMaxBlocks)));
  config.blockDim = dim3(kThreads);
  config.stream = queue.stream;
  return cudaLaunchKernelEx(&config, kernel, args...);
}

// Gives each row to a team of threads no wider than it needs, so that narrow rows still fill a block.
struct RowTeams {
  Index rows;
  int team = 1;

  RowTeams(Index rows, Index vectors_per_row) : rows(vectors_per_row ? rows : 0) {
    while (team < kThreads && team < vectors_per_row) team *= 2;
  }
  Index blocks() const { return (rows * team + kThreads - 1) / kThreads; }

  template <class Body>
  __device__ void for_rows(const Body& body) const {
    const Index step = Index{gridDim.x} * kThreads / team;
    for (Index row = (Index{blockIdx.x} * kThreads + threadIdx.x) / team; row < rows; row += step) body(row);
  }
  template <class V, class Body>
  __device__ void for_columns(Index width, const Body& body) const {
    for (Index column = threadIdx.x % team * V::kCount; column < width; column += team * V::kCount) body(column);
  }
};

// Every thread of the block must call it, and gets the same result.
template <class T, class Combine>
__device__ T reduce_block(T value, const Combine& combine) {
  __shared__ T of_warp[kThreads / kWarp];
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(0xffffffffu, value, distance));
  }
  __syncthreads();  // The previous reduction may still be being read.
  if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = of_warp[0];
  for (int warp = 1; warp < kThreads / kWarp; ++warp) value = combine(value, of_warp[warp]);
  return value;
}

}  // namespace twinkle
