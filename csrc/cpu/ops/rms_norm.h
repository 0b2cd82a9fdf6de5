// The weight's gradient is summed over this many rows before it joins the total, which keeps long sums accurate.
constexpr Index kRowsPerPartialSum = 64;

inline float inverse_rms(float sum_of_squares, Index width, float eps) {
  return 1 / std::sqrt(sum_of_squares / width + eps);
}

template <class T>
void normalize_row(const T* x, const float* weight, Index width, float eps, T* normed) {
  const float factor = inverse_rms(dot(x, x, width), width, eps);
  for_lanes(width, [=](Index i, int count) {
    store(normed + i, load(x + i, count) * factor * load(weight + i, count), count);
  });
}

template <class T>
void differentiate_norm_row(const T* grad_normed, const T* grad_skip, const T* x, const float* weight, Index width,
                            float eps, T* grad_x, float* grad_weight) {
  Vec squares{}, products{};
  for_lanes(width, [&](Index i, int count) {
    const Vec value = load(x + i, count);
    squares += value * value;
    products += value * load(grad_normed + i, count) * load(weight + i, count);
  });
  const float factor = inverse_rms(sum_lanes(squares), width, eps);
  const float projection = sum_lanes(products) * factor / width;
  for_lanes(width, [=](Index i, int count) {
    const Vec unit = load(x + i, count) * factor, grad = load(grad_normed + i, count);
    Vec total = (grad * load(weight + i, count) - unit * projection) * factor;
    if (grad_skip) total += load(grad_skip + i, count);
    store(grad_x + i, total, count);
    if (grad_weight) store(grad_weight + i, load(grad_weight + i, count) + grad * unit, count);
  });
}

void rms_norm_forward(int threads, In x, In residual, In weight, float eps, Out normed, Out stream) {
  with_element_type(x, [&](auto element) {
    using T = decltype(element);
    parallel_chunks(x.count, x.width, threads, [&](Index begin, Index end, Index) {
      for (Index row = begin; row < end; ++row) {
        const T* input = x.row<T>(row);
        if (residual) {
          const T* addend = residual.row<T>(row);
          T* sum = stream.row<T>(row);
          for_lanes(x.width, [=](Index i, int count) {
            store(sum + i, load(input + i, count) + load(addend + i, count), count);
          });
          input = sum;
        }
        normalize_row(input, weight.row<float>(0), x.width, eps, normed.row<T>(row));
      }
    });
  });
}

void rms_norm_backward(int threads, In grad_normed, In grad_stream, In stream, In weight, float eps, Out grad_total,
                       Out grad_weight_by_thread) {
  with_element_type(stream, [&](auto element) {
    using T = decltype(element);
    parallel_chunks(stream.count, stream.width, threads, [&](Index begin, Index end, Index chunk) {
      const Scratch partial(1, stream.width);
      for (Index first = begin; first < end; first += kRowsPerPartialSum) {
        if (grad_weight_by_thread) partial.zero(1);
        for (Index row = first; row < std::min(end, first + kRowsPerPartialSum); ++row) {
          differentiate_norm_row<T>(grad_normed.row<T>(row), grad_stream ? grad_stream.row<T>(row) : nullptr,
                                    stream.row<T>(row), weight.row<float>(0), stream.width, eps, grad_total.row<T>(row),
                                    grad_weight_by_thread ? partial.data : nullptr);
        }
        if (grad_weight_by_thread) add_to(grad_weight_by_thread.row<float>(chunk), partial.data, stream.width);
      }
    });
  });
}
