// Register-blocked products of cache-sized matrices.
//
// Operands are made of 32-bit words, held in float storage. A word is one fp32 value or, for bf16 data on a CPU with a
// bf16 dot product, two bf16 values that are neighbours along the summed axis.

template <class T>
constexpr int kPerWord = kHasBf16Dot&& std::is_same_v<T, BFloat16> ? 2 : 1;

template <class T>
constexpr Index padded_words(Index width) {
  return round_up(ceil_div(width, kPerWord<T>), kLanes);
}

// Row counts given to `matmul` are multiples of this.
constexpr int kRowStep = 8;

// Enough independent sums to hide the multiply-add's latency, in half of the registers.
constexpr int kAccumulators = kLanes == 16 ? 16 : 8;

// The word operations for fp32.
template <int PerWord>
struct Words {
  static Vec multiply_add(Vec sum, Vec a, Vec b) { return sum + a * b; }

  // The words of `count` consecutive values.
  template <class T>
  static Vec load_along(const T* from, int count) {
    return load(from, count);
  }

  // Stores 2 * kLanes consecutive values.
  static void store_along(float* to, Vec low, Vec high) {
    store(to, low);
    store(to + kLanes, high);
  }

  // Stores parts of two consecutive rows, for a sum over rows.
  static void store_across(float* to, Index stride, Vec first, Vec second) {
    store(to, first);
    store(to + stride, second);
  }
};

#if TWINKLE_LANES == 16
template <>
struct Words<2> {
  static Vec multiply_add(Vec sum, Vec a, Vec b) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }

  static Vec load_along(const BFloat16* from, int count) {
    return (Vec)_mm512_maskz_loadu_epi16((uint64_t{1} << count) - 1, from);
  }

  static void store_along(float* to, Vec low, Vec high) { store(to, (Vec)_mm512_cvtne2ps_pbh(high, low)); }

  static void store_across(float* to, Index, Vec first, Vec second) {
    const IntVec zip = lane_ids() | (lane_ids() + kLanes) << 16;
    store(to, (Vec)_mm512_permutexvar_epi16((__m512i)zip, (__m512i)_mm512_cvtne2ps_pbh(second, first)));
  }
};
#endif

// The left operand is read a word at a time, so it may be transposed for free.
struct Left {
  const float* words;
  Index row_stride, depth_stride;
};

// Dense rows of whole vectors: the right operand [depth][columns], or the result [rows][columns].
struct Matrix {
  float* data;
  Index stride;

  float* row(Index index) const { return data + index * stride; }
  Matrix from(Index first_row, Index first_column = 0) const { return {row(first_row) + first_column, stride}; }
  Left as_left() const { return {data, stride, 1}; }
  Left transposed() const { return {data, 1, stride}; }
};

// A Matrix that owns its storage, with columns padded to whole vectors.
struct Scratch : Matrix {
  Scratch(Index rows, Index columns) : Matrix{nullptr, round_up(columns, kLanes)}, storage(rows * stride) {
    data = storage;
  }
  void zero(Index rows) const { std::memset(data, 0, rows * stride * sizeof(float)); }

  Buffer storage;
};

enum class Result { overwrite, add };

// With `Streams`, the left operand is dense rows in main memory, and those after it are fetched during the arithmetic.
template <class T, Result Mode, int Vectors, bool Streams>
__attribute__((noinline)) void matmul_columns(Left left, Matrix right, Matrix result, Index rows, Index depth) {
  constexpr int kRows = std::min(kRowStep, kAccumulators / Vectors);
  for (Index first = 0; first < rows; first += kRows) {
    Vec sums[kRows][Vectors] = {};
    const float* left_words = left.words + first * left.row_stride;
    const float* right_words = right.data;
    const float* const right_end = right.row(depth);
    [[maybe_unused]] const float* ahead = left_words + rows * left.row_stride;
    do {
      if constexpr (Streams) __builtin_prefetch(std::exchange(ahead, ahead + kRows), 0, 2);
#pragma GCC unroll 8
      for (int row = 0; row < kRows; ++row) {
        const Vec word = splat(left_words[row * left.row_stride]);
#pragma GCC unroll 4
        for (int vector = 0; vector < Vectors; ++vector) {
          const Vec words = load(right_words + vector * kLanes);
          sums[row][vector] = Words<kPerWord<T>>::multiply_add(sums[row][vector], word, words);
        }
      }
      left_words += left.depth_stride;
      right_words += right.stride;
    } while (right_words != right_end);
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
      for (int vector = 0; vector < Vectors; ++vector) {
        float* to = result.row(first + row) + vector * kLanes;
        store(to, Mode == Result::add ? load(to) + sums[row][vector] : sums[row][vector]);
      }
    }
  }
}

// result [rows][columns] = or += left @ right, summed over `depth` > 0 values of type T.
template <class T, Result Mode, int Vectors = kAccumulators / 4, bool Streams = false>
inline void matmul(Left left, Matrix right, Matrix result, Index rows, Index columns, Index depth) {
  Index done = 0;
  for (; done + Vectors * kLanes <= columns; done += Vectors * kLanes) {
    matmul_columns<T, Mode, Vectors, Streams>(left, right.from(0, done), result.from(0, done), rows,
                                              ceil_div(depth, kPerWord<T>));
  }
  if constexpr (Vectors > 1) {
    matmul<T, Mode, Vectors / 2, Streams>(left, right.from(0, done), result.from(0, done), rows, columns - done,
                                          depth);
  }
}

// The packers turn `count` rows of `width` values into words, padding with zeros. A null row is all zeros.

template <class T>
inline Vec load_words(const T* row, Index word, Index width) {
  const Index first = word * kPerWord<T>;
  if (!row) return Vec{};
  return Words<kPerWord<T>>::load_along(row + first, std::min<Index>(width - first, kLanes * kPerWord<T>));
}

// [count][width words]: a left operand for a sum over the width.
template <class T>
void pack_along(const T* const* rows, Index count, Index width, Matrix to) {
  for (Index row = 0; row < count; ++row) {
    for (Index word = 0; word * kPerWord<T> < width; word += kLanes) {
      store(to.row(row) + word, load_words(rows[row], word, width));
    }
  }
}

// [width words, padded to kLanes][count]: a right operand for a sum over the width. `count` is whole vectors.
template <class T>
void pack_transposed(const T* const* rows, Index count, Index width, Matrix to) {
  for (Index first = 0; first < count; first += kLanes) {
    for (Index word = 0; word * kPerWord<T> < width; word += kLanes) {
      Vec block[kLanes];
#pragma GCC unroll 16
      for (int lane = 0; lane < kLanes; ++lane) block[lane] = load_words(rows[first + lane], word, width);
      transpose(block);
#pragma GCC unroll 16
      for (int lane = 0; lane < kLanes; ++lane) store(to.row(word + lane) + first, block[lane]);
    }
  }
}

// [count words][width]: a right operand for a sum over the rows. `count` is even.
template <class T>
void pack_across(const T* const* rows, Index count, Index width, Matrix to) {
  for (Index row = 0; row < count; row += 2) {
    const T *first = rows[row], *second = rows[row + 1];
    float* words = to.row(row / kPerWord<T>);
    for_lanes(width, [=](Index i, int lanes) {
      Words<kPerWord<T>>::store_across(words + i, to.stride, first ? load(first + i, lanes) : Vec{},
                                       second ? load(second + i, lanes) : Vec{});
    });
  }
}
