// One row of a mask. Each entry is a hash of (seed, row, column), so threads and vector width do not change it.
class RowMask {
 public:
  RowMask(uint64_t seed, Index row, double probability) : threshold_(probability * 0x1p32) {
    uint64_t key = seed + row * 0x9e3779b97f4a7c15;  // SplitMix64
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

void dropout(int threads, In x, In addend, double probability, uint64_t seed, Out out) {
  with_element_type(x, [&](auto element) {
    using T = decltype(element);
    parallel_chunks(x.count, x.width, threads, [&](Index begin, Index end, Index) {
      for (Index row = begin; row < end; ++row) {
        const RowMask mask(seed, row, probability);
        const T *from = x.row<T>(row), *base = addend ? addend.row<T>(row) : nullptr;
        T* to = out.row<T>(row);
        for_lanes(x.width, [=](Index i, int count) {
          const Vec kept = mask.apply(load(from + i, count), i);
          store(to + i, base ? load(base + i, count) + kept : kept, count);
        });
      }
    });
  });
}
