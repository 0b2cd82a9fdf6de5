// The row that each tap of one token reads.
template <class T>
class TapRows {
 public:
  TapRows(In rows, In sources) : rows_(rows), sources_(sources), pointers_(sources.width), zeros_(rows.width) {}

  const T* const* of(Index token) {
    const int64_t* source = sources_.row<int64_t>(token);
    for (const T*& pointer : pointers_) {
      pointer = *source < 0 ? zeros_.data() : rows_.row<T>(*source);
      ++source;
    }
    return pointers_.data();
  }

 private:
  const Rows &rows_, &sources_;
  std::vector<const T*> pointers_;
  const std::vector<T> zeros_;
};

void convolve(int threads, In rows, In taps, In sources, bool activate, In grad, Out out) {
  with_element_type(rows, [&](auto element) {
    using T = decltype(element);
    const Index width = out.width, tap_count = taps.count;
    const float* weights = taps.row<float>(0);
    parallel_chunks(out.count, width, threads, [&](Index begin, Index end, Index) {
      TapRows<T> tap_rows(rows, sources);
      for (Index token = begin; token < end; ++token) {
        const T* const* read = tap_rows.of(token);
        const T* incoming = grad ? grad.row<T>(token) : nullptr;
        T* to = out.row<T>(token);
        for_lanes(width, [=](Index i, int count) {
          Vec sum{};
          for (Index tap = 0; tap < tap_count; ++tap) {
            sum += load(read[tap] + i, count) * load(weights + tap * width + i, count);
          }
          if (activate) {
            const Gain gain = gain_of<Activation::silu>(sum);
            sum = incoming ? load(incoming + i, count) * (gain.value + sum * gain.slope) : sum * gain.value;
          }
          store(to + i, sum, count);
        });
      }
    });
  });
}

void correlate_taps(int threads, In grad_sums, In rows, In sources, Out grad_taps_by_thread) {
  with_element_type(rows, [&](auto element) {
    using T = decltype(element);
    const Index width = rows.width, tap_count = sources.width;
    parallel_chunks(grad_sums.count, width, threads, [&](Index begin, Index end, Index chunk) {
      TapRows<T> tap_rows(rows, sources);
      for (Index token = begin; token < end; ++token) {
        const T* const* read = tap_rows.of(token);
        const T* grad = grad_sums.row<T>(token);
        for (Index tap = 0; tap < tap_count; ++tap) {
          float* total = grad_taps_by_thread.row<float>(chunk * tap_count + tap);
          for_lanes(width, [=](Index i, int count) {
            store(total + i, load(total + i, count) + load(grad + i, count) * load(read[tap] + i, count), count);
          });
        }
      }
    });
  });
}
