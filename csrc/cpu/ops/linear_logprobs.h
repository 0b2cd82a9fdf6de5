// The softmax passes over a tile of logits. A row stays in the L1 cache from its first pass to its last.

template <bool Capped>
struct LogitTransform {
  float temperature, softcap;

  // Ends in a division, which cannot fuse with the subtraction of the peak: the peak's own exponent is exactly 0.
  Vec score(Vec logit) const { return (Capped ? tanh(logit * (1 / softcap)) * softcap : logit) / temperature; }

  Vec slope(Vec score) const {
    if (!Capped) return splat(1 / temperature);
    const Vec ratio = score * (temperature / softcap);
    return (1.0f - ratio * ratio) * (1 / temperature);
  }
};

// Calls `body(transform, row's logits, row, label's column or -1)` on every row of a tile.
template <class Body>
void for_logit_rows(int threads, In logits, In labels, Index first_id, float temperature, std::optional<float> softcap,
                    const Body& body) {
  with_element_type(logits, [&](auto element) {
    parallel_chunks(logits.count, logits.width, threads, [&](Index begin, Index end, Index) {
      for (Index row = begin; row < end; ++row) {
        auto* values = logits.row<decltype(element)>(row);
        const Index label = labels.at<int64_t>(row);
        const Index column = label >= first_id && label < first_id + logits.width ? label - first_id : -1;
        if (softcap) {
          body(LogitTransform<true>{temperature, *softcap}, values, row, column);
        } else {
          body(LogitTransform<false>{temperature, 1}, values, row, column);
        }
      }
    });
  });
}

// Skips NaNs; they reach the result through the mass.
template <class T>
float largest_of(const T* values, Index width) {
  Vec largest = splat(-kInfinity);
  for_lanes(width, [&](Index i, int count) {
    largest = max(keep_first(load(values + i, count), count, -kInfinity), largest);
  });
  return max_lanes(largest);
}

template <class T>
Index first_column_of(float largest, const T* values, Index width) {
  constexpr Index kStride = 16 * kLanes;
  Index column = 0;
  while (column + kStride < width && largest_of(values + column, kStride) != largest) column += kStride;
  while (column + 1 < width && load(values + column, 1)[0] != largest) ++column;
  return column;
}

void fold_tile(int threads, Out logits, In labels, Index first_id, float temperature, std::optional<float> softcap,
               Out peaks, Out masses, Out label_scores, Out moments, Out argmax, bool keep_weights, Out decays) {
  const Index width = logits.width;
  const auto fold_row = [&](auto transform, auto* values, Index row, Index label_column) {
    const float largest = largest_of(values, width);
    const float old_peak = peaks.at<float>(row), peak = std::max(old_peak, transform.score(splat(largest))[0]);
    if (argmax && peak > old_peak) argmax.at<int64_t>(row) = first_id + first_column_of(largest, values, width);
    if (label_column >= 0) label_scores.at<float>(row) = transform.score(load(values + label_column, 1))[0];

    Vec mass{}, moment{};
    for_lanes(width, [=, &mass, &moment](Index i, int count) {
      const Vec score = transform.score(load(values + i, count)), shifted = score - peak;
      const Vec weight = keep_first(exp(shifted), count, 0);
      mass += weight;
      moment += weight * shifted;
      if (keep_weights) store(values + i, weight * transform.slope(score), count);
    });
    if (keep_weights && label_column >= 0) values[label_column] = {};

    const float shift = old_peak - peak, decay = std::exp(shift), old_mass = masses.at<float>(row) * decay;
    if (moments) moments.at<float>(row) = moments.at<float>(row) * decay + old_mass * shift + sum_lanes(moment);
    masses.at<float>(row) = old_mass + sum_lanes(mass);
    peaks.at<float>(row) = peak;
    decays.at<float>(row) = decay;
  };
  for_logit_rows(threads, logits, labels, first_id, temperature, softcap, fold_row);
}

void differentiate_tile(int threads, Out logits, In labels, Index first_id, float temperature,
                        std::optional<float> softcap, In peaks, In constants, In linears, In at_labels) {
  const auto differentiate_row = [&](auto transform, auto* values, Index row, Index label_column) {
    const float peak = peaks.at<float>(row), constant = constants.at<float>(row);
    const float linear = linears ? linears.at<float>(row) : 0;
    const auto gradient = [=](Vec logit, float extra) {
      const Vec score = transform.score(logit), shifted = score - peak;
      return (exp(shifted) * (constant + linear * shifted) + extra) * transform.slope(score);
    };
    const Vec label_logit = label_column >= 0 ? load(values + label_column, 1) : Vec{};
    for_lanes(logits.width,
              [=](Index i, int count) { store(values + i, gradient(load(values + i, count), 0), count); });
    if (label_column >= 0) store(values + label_column, gradient(label_logit, at_labels.at<float>(row)), 1);
  };
  for_logit_rows(threads, logits, labels, first_id, temperature, softcap, differentiate_row);
}

void accumulate(int threads, Out total, In part, In decays) {
  with_element_type(part, [&](auto element) {
    parallel_chunks(total.count, total.width, threads, [&](Index begin, Index end, Index) {
      for (Index row = begin; row < end; ++row) {
        float* sum = total.row<float>(row);
        const auto* addend = part.row<decltype(element)>(row);
        const float decay = decays ? decays.at<float>(row) : 1;
        for_lanes(total.width, [=](Index i, int count) {
          store(sum + i, load(sum + i, count) * decay + load(addend + i, count), count);
        });
      }
    });
  });
}
