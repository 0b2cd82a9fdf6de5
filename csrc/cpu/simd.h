// A vector of fp32 lanes on the compiler's vector extensions, with intrinsics only where those fall short.

constexpr int kLanes = TWINKLE_LANES;
constexpr bool kHasBf16Dot = kLanes == 16;

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef int32_t IntVec __attribute__((vector_size(4 * kLanes)));
typedef uint32_t BitsVec __attribute__((vector_size(4 * kLanes)));
typedef uint16_t HalfBitsVec __attribute__((vector_size(2 * kLanes)));

template <int... Lane>
using LaneList = std::integer_sequence<int, Lane...>;
using AllLanes = std::make_integer_sequence<int, kLanes>;

template <int... Lane>
inline Vec splat(float value, LaneList<Lane...>) {
  return Vec{(void(Lane), value)...};
}
inline Vec splat(float value) { return splat(value, AllLanes{}); }

template <int... Lane>
inline IntVec lane_ids(LaneList<Lane...>) {
  return IntVec{Lane...};
}
inline IntVec lane_ids() { return lane_ids(AllLanes{}); }

// Loads read `count` elements and zero the other lanes; stores write `count` elements.
#if TWINKLE_LANES == 16

inline __mmask16 first_lanes(int count) { return (1u << count) - 1; }

inline Vec load(const float* from, int count = kLanes) {
  return count == kLanes ? _mm512_loadu_ps(from) : _mm512_maskz_loadu_ps(first_lanes(count), from);
}

inline Vec load(const BFloat16* from, int count = kLanes) {
  const __m256i bits = count == kLanes ? _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from))
                                       : _mm256_maskz_loadu_epi16(first_lanes(count), from);
  return (Vec)((BitsVec)_mm512_cvtepu16_epi32(bits) << 16);
}

inline void store(float* to, Vec value, int count = kLanes) {
  if (count == kLanes) return _mm512_storeu_ps(to, value);
  _mm512_mask_storeu_ps(to, first_lanes(count), value);
}

inline void store(BFloat16* to, Vec value, int count = kLanes) {
  const __m256i bits = (__m256i)_mm512_cvtneps_pbh(value);
  if (count == kLanes) return _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), bits);
  _mm256_mask_storeu_epi16(to, first_lanes(count), bits);
}

#else

inline Vec load(const float* from, int count = kLanes) {
  Vec value{};
  std::memcpy(&value, from, count * sizeof(float));
  return value;
}

inline Vec load(const BFloat16* from, int count = kLanes) {
  HalfBitsVec bits{};
  std::memcpy(&bits, from, count * sizeof(BFloat16));
#if TWINKLE_LANES == 8
  return (Vec)((BitsVec)_mm256_cvtepu16_epi32((__m128i)bits) << 16);
#else
  return (Vec)(__builtin_convertvector(bits, BitsVec) << 16);
#endif
}

inline void store(float* to, Vec value, int count = kLanes) { std::memcpy(to, &value, count * sizeof(float)); }

inline void store(BFloat16* to, Vec value, int count = kLanes) {
  const BitsVec bits = (BitsVec)value;
  const BitsVec nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  const BitsVec quiet_nan = BitsVec{} + 0x7fc0;  // Rounding could carry a NaN into an infinity or a zero.
  const HalfBitsVec halves = __builtin_convertvector(value == value ? nearest_even : quiet_nan, HalfBitsVec);
  std::memcpy(to, &halves, count * sizeof(BFloat16));
}

#endif

// Calls `body(offset, count)` over `size` elements. Flattening makes `count` a constant in the main loop.
template <class Body>
__attribute__((flatten)) inline void for_lanes(Index size, Body body) {
  Index offset = 0;
  for (; offset + kLanes <= size; offset += kLanes) body(offset, kLanes);
  if (offset < size) body(offset, static_cast<int>(size - offset));
}

inline Vec keep_first(Vec value, int count, float fill) {
  if (count == kLanes) return value;
  return lane_ids() < count ? value : splat(fill);
}

// Picks lanes from a followed by b.
template <int... Source>
inline Vec shuffle(Vec a, Vec b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Source...);
#else
  return __builtin_shuffle(a, b, IntVec{Source...});
#endif
}

template <int Distance, int... Lane>
inline Vec swap_lanes(Vec value, LaneList<Lane...>) {
  return shuffle<(Lane ^ Distance)...>(value, value);
}

template <int First, int... Lane>
inline Vec zip_lanes(Vec a, Vec b, LaneList<Lane...>) {
  return shuffle<(First + Lane / 2 + Lane % 2 * kLanes)...>(a, b);
}

// Returns b if either is NaN.
inline Vec max(Vec a, Vec b) { return a > b ? a : b; }

template <int Distance = kLanes / 2>
inline float sum_lanes(Vec value) {
  if constexpr (Distance == 0) return value[0];
  else return sum_lanes<Distance / 2>(value + swap_lanes<Distance>(value, AllLanes{}));
}

template <int Distance = kLanes / 2>
inline float max_lanes(Vec value) {
  if constexpr (Distance == 0) return value[0];
  else return max_lanes<Distance / 2>(max(value, swap_lanes<Distance>(value, AllLanes{})));
}

// A perfect shuffle rotates the bits of an element's index by one, so log2(kLanes) of them swap row and column.
__attribute__((always_inline)) inline void transpose(Vec (&rows)[kLanes]) {
#pragma GCC unroll 4
  for (int round = 1; round < kLanes; round *= 2) {
    Vec zipped[kLanes];
#pragma GCC unroll 8
    for (int row = 0; row < kLanes / 2; ++row) {
      zipped[2 * row] = zip_lanes<0>(rows[row], rows[row + kLanes / 2], AllLanes{});
      zipped[2 * row + 1] = zip_lanes<kLanes / 2>(rows[row], rows[row + kLanes / 2], AllLanes{});
    }
#pragma GCC unroll 16
    for (int row = 0; row < kLanes; ++row) rows[row] = zipped[row];
  }
}

template <class To, class From>
inline void store_scaled(To* to, const From* from, Index size, float factor) {
  for_lanes(size, [=](Index i, int count) { store(to + i, load(from + i, count) * factor, count); });
}

template <class To, class From>
inline void add_to(To* total, const From* part, Index size) {
  for_lanes(size, [=](Index i, int count) { store(total + i, load(total + i, count) + load(part + i, count), count); });
}

template <class T>
inline float dot(const T* a, const T* b, Index size) {
  Vec sum{};
  for_lanes(size, [&](Index i, int count) { sum += load(a + i, count) * load(b + i, count); });
  return sum_lanes(sum);
}
