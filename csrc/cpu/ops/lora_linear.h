// LoRA's thin products between a wide [tokens, width] tensor and a low-rank one. Each passes over the wide tensor once,
// a few rows at a time, and applies dropout to those rows while they are in cache.

constexpr Index kTokensPerOuterProduct = 32;

// MAX_THIN_RANK in twinkle_kernels/backends/cpu/lora_linear.py.
constexpr Index kMaxThinRank = 64;

// The fp32 update of kRowStep rows by this many columns stays in the L1 cache.
constexpr Index kColumnsPerUpdate = 256;

// One row of a mask. Each entry is a hash of (seed, row, column), so threads and vector width do not change it.
class RowMask {
 public:
  RowMask(const DropoutMask& mask, Index row) : threshold_(mask.first * 0x1p32) {
    uint64_t key = mask.second + static_cast<uint64_t>(row) * 0x9e3779b97f4a7c15;  // SplitMix64
    key = (key ^ key >> 30) * 0xbf58476d1ce4e5b9;
    key = (key ^ key >> 27) * 0x94d049bb133111eb;
    key ^= key >> 31;
    offset_ = key;
    scramble_ = key >> 32;
  }

  // A dropped NaN stays NaN, as with torch's dropout.
  Vec apply(Vec values, Index first_column) const {
    BitsVec hash = ((BitsVec)lane_ids() + (static_cast<uint32_t>(first_column) + offset_)) * 0x9e3779b1;
    hash = (hash ^ hash >> 16 ^ scramble_) * 0x85ebca6b;
    hash = (hash ^ hash >> 13) * 0xc2b2ae35;
    return hash < threshold_ ? values * 0.0f : values;
  }

 private:
  uint32_t threshold_, offset_, scramble_;
};

// Hands the packers `size` rows of a tensor at a time, after dropout if there is a mask.
template <class T>
class RowReader {
 public:
  RowReader(In tensor, Index size, OptionalMask mask = std::nullopt)
      : tensor_(tensor), mask_(mask), pointers_(size), dropped_(mask ? size * tensor.width : 0) {}

  // Rows from `end` on are null.
  const T* const* read(Index first, Index end) {
    for (size_t slot = 0; slot < pointers_.size(); ++slot) {
      const Index row = first + slot;
      pointers_[slot] = row >= end ? nullptr : mask_ ? drop(row, slot) : tensor_.row<T>(row);
    }
    return pointers_.data();
  }

 private:
  const T* drop(Index row, Index slot) {
    const RowMask mask(*mask_, row);
    const T* from = tensor_.row<T>(row);
    T* to = dropped_.data() + slot * tensor_.width;
    for_lanes(tensor_.width, [=](Index i, int count) { store(to + i, mask.apply(load(from + i, count), i), count); });
    return to;
  }

  const Rows& tensor_;
  const OptionalMask mask_;
  std::vector<const T*> pointers_;
  std::vector<T> dropped_;
};

// For a few tokens and a basis as tall as a layer's weight: the tokens are packed, and the basis is read where it lies.
template <class T>
void project_few_rows(int threads, In wide, In basis, float scale, Out low) {
  constexpr Index kBand = 16;  // rows of the basis
  const Index words = padded_words<T>(wide.width);
  const Scratch tokens(words, wide.count);
  pack_transposed(RowReader<T>(wide, tokens.stride).read(0, wide.count), tokens.stride, wide.width, tokens);
  const bool is_words = sizeof(T) * kPerWord<T> == sizeof(float) && basis.inner_axes.empty() &&
                        basis.width % kPerWord<T> == 0 && basis.outer_stride % kPerWord<T> == 0;
  parallel_chunks(ceil_div(basis.count, kBand), kBand * wide.width, threads, [&](Index begin, Index end, Index) {
    RowReader<T> reader(basis, kBand);
    const Scratch packed(kBand, words), sums(kBand, wide.count);
    for (Index first = begin * kBand; first < end * kBand; first += kBand) {
      const Index count = std::min(kBand, basis.count - first);
      Left band = packed.as_left();
      if (is_words && count == kBand) {
        band = {reinterpret_cast<const float*>(basis.row<T>(first)), basis.outer_stride / kPerWord<T>, 1};
      } else {
        pack_along(reader.read(first, basis.count), kBand, wide.width, packed);
      }
      matmul<T, Result::overwrite, 2, true>(band, tokens, sums, kBand, sums.stride, wide.width);
      for_lanes(count, [&](Index row, int lanes) {
        for (Index token = 0; token < wide.count; token += kLanes) {
          Vec block[kLanes];
#pragma GCC unroll 16
          for (int lane = 0; lane < kLanes; ++lane) block[lane] = load(sums.row(row + lane) + token);
          transpose(block);
          for (Index lane = 0; lane < std::min<Index>(kLanes, wide.count - token); ++lane) {
            store(low.row<T>(token + lane) + first + row, block[lane] * scale, lanes);
          }
        }
      });
    }
  });
}

void lora_project(int threads, In wide, In basis, float scale, OptionalMask mask, Out low) {
  with_element_type(wide, [&](auto element) {
    using T = decltype(element);
    if (!mask && basis.count > kMaxThinRank && wide.count > 0) {
      return project_few_rows<T>(threads, wide, basis, scale, low);
    }
    const Index rank = basis.count, words = padded_words<T>(wide.width);
    const Scratch packed_basis(words, rank);
    pack_transposed(RowReader<T>(basis, packed_basis.stride).read(0, rank), packed_basis.stride, wide.width,
                    packed_basis);
    parallel_chunks(wide.count, wide.width, threads, [&](Index begin, Index end, Index) {
      RowReader<T> reader(wide, kRowStep, mask);
      const Scratch packed(kRowStep, words), sums(kRowStep, rank);
      for (Index first = begin; first < end; first += kRowStep) {
        pack_along(reader.read(first, end), kRowStep, wide.width, packed);
        matmul<T, Result::overwrite>(packed.as_left(), packed_basis, sums, kRowStep, sums.stride, wide.width);
        for (Index row = first; row < std::min(end, first + kRowStep); ++row) {
          store_scaled(low.row<T>(row), sums.row(row - first), rank, scale);
        }
      }
    });
  });
}

template <class T>
void add_update(const float* update, Span columns, const OptionalMask& mask, Index row, T* wide) {
  T* to = wide + columns.begin;
  if (!mask) return add_to(to, update, columns.size());
  const RowMask row_mask(*mask, row);
  for_lanes(columns.size(), [=](Index i, int count) {
    store(to + i, load(to + i, count) + row_mask.apply(load(update + i, count), columns.begin + i), count);
  });
}

void lora_expand(int threads, In low, In basis, OptionalMask mask, Out wide) {
  with_element_type(wide, [&](auto element) {
    using T = decltype(element);
    const Index rank = basis.count, even_rank = round_up(rank, 2);
    const Scratch packed_basis(even_rank / kPerWord<T>, wide.width);
    pack_across(RowReader<T>(basis, even_rank).read(0, rank), even_rank, wide.width, packed_basis);
    parallel_chunks(wide.count, wide.width, threads, [&](Index begin, Index end, Index) {
      RowReader<T> reader(low, kRowStep);
      const Scratch packed(kRowStep, padded_words<T>(rank)), update(kRowStep, kColumnsPerUpdate);
      for (Index first = begin; first < end; first += kRowStep) {
        pack_along(reader.read(first, end), kRowStep, rank, packed);
        for (Index column = 0; column < wide.width; column += kColumnsPerUpdate) {
          const Span columns{column, std::min(wide.width, column + kColumnsPerUpdate)};
          matmul<T, Result::overwrite>(packed.as_left(), packed_basis.from(0, column), update, kRowStep,
                                       round_up(columns.size(), kLanes), rank);
          for (Index row = first; row < std::min(end, first + kRowStep); ++row) {
            add_update(update.row(row - first), columns, mask, row, wide.row<T>(row));
          }
        }
      }
    });
  });
}

void lora_correlate(int threads, In low, In wide, OptionalMask mask, Out basis) {
  with_element_type(wide, [&](auto element) {
    using T = decltype(element);
    constexpr Index kTokens = kTokensPerOuterProduct;
    const Index padded_rank = round_up(low.width, kRowStep);
    std::vector<std::optional<Scratch>> sums_by_chunk(threads);
    parallel_chunks(wide.count, wide.width, threads, [&](Index begin, Index end, Index chunk) {
      const Scratch& sums = sums_by_chunk[chunk].emplace(padded_rank, wide.width);
      RowReader<T> low_reader(low, kTokens), wide_reader(wide, kTokens, mask);
      const Scratch packed_low(kTokens / kPerWord<T>, padded_rank), packed_wide(kTokens / kPerWord<T>, wide.width);
      sums.zero(padded_rank);
      packed_low.zero(kTokens / kPerWord<T>);
      for (Index first = begin; first < end; first += kTokens) {
        pack_across(low_reader.read(first, end), kTokens, low.width, packed_low);
        pack_across(wide_reader.read(first, end), kTokens, wide.width, packed_wide);
        matmul<T, Result::add>(packed_low.transposed(), packed_wide, sums, padded_rank, sums.stride, kTokens);
      }
    });
    parallel_chunks(low.width, wide.width, threads, [&](Index begin, Index end, Index) {
      const Scratch total(1, wide.width);
      for (Index row = begin; row < end; ++row) {
        total.zero(1);
        for (const auto& sums : sums_by_chunk) {
          if (sums) add_to(total.data, sums->row(row), wide.width);
        }
        store_scaled(basis.row<T>(row), total.data, wide.width, 1);
      }
    });
  });
}
