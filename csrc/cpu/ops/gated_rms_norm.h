void gated_norm_forward(int threads, In x, In gate, In weight, float eps, Out out) {
  with_element_type(x, [&](auto element) {
    using T = decltype(element);
    const float* gain = weight.row<float>(0);
    parallel_chunks(x.count, x.width, threads, [&](Index begin, Index end, Index) {
      for (Index row = begin; row < end; ++row) {
        const T *values = x.row<T>(row), *logits = gate.row<T>(row);
        T* to = out.row<T>(row);
        const float factor = inverse_rms(dot(values, values, x.width), x.width, eps);
        for_lanes(x.width, [=](Index i, int count) {
          const Vec logit = load(logits + i, count);
          store(to + i, load(values + i, count) * factor * load(gain + i, count) * (logit * sigmoid(logit)), count);
        });
      }
    });
  });
}

// `grad_normed` is room for one row.
template <class T>
void differentiate_gated_norm_row(const T* grad, const T* x, const T* gate, const float* weight, Index width, float eps,
                                  float* grad_normed, T* grad_x, T* grad_gate, float* grad_weight) {
  const float factor = inverse_rms(dot(x, x, width), width, eps);
  Vec products{};
  for_lanes(width, [&](Index i, int count) {
    const Vec logit = load(gate + i, count), incoming = load(grad + i, count);
    const Vec normed = load(x + i, count) * factor * load(weight + i, count);
    const Gain gain = gain_of<Activation::silu>(logit);
    const Vec gated = incoming * logit * gain.value;
    store(grad_gate + i, incoming * normed * (gain.value + logit * gain.slope), count);
    store(grad_normed + i, gated, count);
    products += gated * normed;
  });
  const float projection = sum_lanes(products) / width;
  for_lanes(width, [=](Index i, int count) {
    const Vec unit = load(x + i, count) * factor, gated = load(grad_normed + i, count);
    store(grad_x + i, (gated * load(weight + i, count) - unit * projection) * factor, count);
    if (grad_weight) store(grad_weight + i, load(grad_weight + i, count) + gated * unit, count);
  });
}

void gated_norm_backward(int threads, In grad, In x, In gate, In weight, float eps, Out grad_x, Out grad_gate,
                         Out grad_weight_by_thread) {
  with_element_type(x, [&](auto element) {
    using T = decltype(element);
    parallel_chunks(x.count, x.width, threads, [&](Index begin, Index end, Index chunk) {
      const Scratch partial(1, x.width), grad_normed(1, x.width);
      for (Index first = begin; first < end; first += kRowsPerPartialSum) {
        partial.zero(1);
        for (Index row = first; row < std::min(end, first + kRowsPerPartialSum); ++row) {
          differentiate_gated_norm_row<T>(grad.row<T>(row), x.row<T>(row), gate.row<T>(row), weight.row<float>(0),
                                          x.width, eps, grad_normed.data, grad_x.row<T>(row), grad_gate.row<T>(row),
                                          grad_weight_by_thread ? partial.data : nullptr);
        }
        if (grad_weight_by_thread) add_to(grad_weight_by_thread.row<float>(chunk), partial.data, x.width);
      }
    });
  });
}
