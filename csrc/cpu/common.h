// What every instruction set shares. All standard headers are included here, ahead of any target pragma, so that the
// linker can never pick an AVX copy of an inline function for the baseline build.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <exception>
#include <limits>
#include <memory>
#include <new>
#include <numeric>
#include <optional>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#if defined(__x86_64__)
// GCC 12 warns about the deliberately undefined vectors in its own intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

namespace twinkle {

using Index = int64_t;

struct Span {
  Index begin, end;
  Index size() const { return end - begin; }
};

struct BFloat16 {
  uint16_t bits;
};

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLog2E = 1.44269504088896341f;

// Less work than this is not worth waking another thread for.
constexpr Index kMinElementsPerThread = 16384;

constexpr Index ceil_div(Index value, Index divisor) { return (value + divisor - 1) / divisor; }
constexpr Index round_up(Index value, Index multiple) { return ceil_div(value, multiple) * multiple; }

// A tensor seen as `count` dense rows of `width` elements, with any strides between the rows.
struct Rows {
  struct Axis {
    Index size, stride;
  };

  void* data = nullptr;
  Index element_size = 0, count = 1, width = 1;
  std::vector<Axis> inner_axes;  // Innermost first. Usually empty, as axes are merged where strides allow.
  Index outer_stride = 0;

  explicit operator bool() const { return data != nullptr; }

  template <class T>
  T* row(Index index) const {
    Index offset = 0;
    for (const Axis& axis : inner_axes) {
      offset += index % axis.size * axis.stride;
      index /= axis.size;
    }
    return static_cast<T*>(data) + offset + index * outer_stride;
  }

  // An element of a one-dimensional tensor.
  template <class T>
  T& at(Index index) const {
    return static_cast<T*>(data)[index];
  }
};

// Calls `body` with a value of the tensor's element type.
template <class Body>
void with_element_type(const Rows& rows, const Body& body) {
  if (rows.element_size == sizeof(float)) return body(float{});
  body(BFloat16{});
}

// Uninitialised floats, aligned to a cache line.
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(Index size) : data_(static_cast<float*>(::operator new(size * sizeof(float), kAlignment))) {}
  operator float*() const { return data_.get(); }

 private:
  static constexpr std::align_val_t kAlignment{64};
  struct Free {
    void operator()(float* data) const { ::operator delete(data, kAlignment); }
  };
  std::unique_ptr<float, Free> data_;
};

template <class Body>
void parallel_tasks(Index tasks, [[maybe_unused]] int threads, const Body& body) {
  std::exception_ptr failure;  // An exception must not leave an OpenMP region.
#pragma omp parallel for schedule(static, 1) num_threads(threads) if (tasks > 1)
  for (Index task = 0; task < tasks; ++task) {
    try {
      body(task);
    } catch (...) {
#pragma omp critical
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

// Calls `body(begin, end, chunk)` on at most `threads` equal chunks of rows.
template <class Body>
void parallel_chunks(Index count, Index width, int threads, const Body& body) {
  const Index chunks = std::min({Index{threads}, count, ceil_div(count * width, kMinElementsPerThread)});
  parallel_tasks(chunks, threads,
                 [&](Index chunk) { body(count * chunk / chunks, count * (chunk + 1) / chunks, chunk); });
}

}  // namespace twinkle
