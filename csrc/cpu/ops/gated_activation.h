// Every activation here is x * gain(x).
struct Gain {
  Vec value, slope;
};

template <Activation Kind>
inline Gain gain_of(Vec x) {
  if constexpr (Kind == Activation::silu) {
    const Vec value = sigmoid(x);
    return {value, value * (1.0f - value)};
  } else if constexpr (Kind == Activation::gelu) {
    const Vec bell = exp(-0.5f * x * x);
    return {normal_cdf(x, bell), 0.39894228f * bell};
  } else {
    // (1 + tanh(u)) / 2 is sigmoid(2u).
    constexpr float kLinear = 2 * 0.79788456f, kCubic = kLinear * 0.044715f;
    const Vec value = sigmoid(x * (kLinear + kCubic * x * x));
    return {value, value * (1.0f - value) * (kLinear + 3 * kCubic * x * x)};
  }
}

template <class T, Activation Kind>
struct GatedRow {
  static void forward(const T* x, Index width, T* out) {
    for_lanes(width, [=](Index i, int count) {
      const Vec gate = load(x + i, count);
      store(out + i, gate * gain_of<Kind>(gate).value * load(x + width + i, count), count);
    });
  }

  static void backward(const T* grad_out, const T* x, Index width, T* grad_x) {
    for_lanes(width, [=](Index i, int count) {
      const Vec gate = load(x + i, count), up = load(x + width + i, count), grad = load(grad_out + i, count);
      const Gain gain = gain_of<Kind>(gate);
      store(grad_x + i, grad * up * (gain.value + gate * gain.slope), count);
      store(grad_x + width + i, grad * (gate * gain.value), count);
    });
  }
};

// Calls `body(GatedRow<T, Kind>{}, T{}, row)` on every row of x.
template <class Body>
void for_gated_rows(int threads, In x, Activation kind, const Body& body) {
  with_element_type(x, [&](auto element) {
    using T = decltype(element);
    parallel_chunks(x.count, x.width, threads, [&](Index begin, Index end, Index) {
      for (Index row = begin; row < end; ++row) {
        if (kind == Activation::silu) body(GatedRow<T, Activation::silu>{}, element, row);
        if (kind == Activation::gelu) body(GatedRow<T, Activation::gelu>{}, element, row);
        if (kind == Activation::gelu_tanh) body(GatedRow<T, Activation::gelu_tanh>{}, element, row);
      }
    });
  });
}

void gated_forward(int threads, In x, Activation kind, Out out) {
  for_gated_rows(threads, x, kind, [&](auto gated, auto element, Index row) {
    using T = decltype(element);
    gated.forward(x.row<T>(row), out.width, out.row<T>(row));
  });
}

void gated_backward(int threads, In grad, In x, Activation kind, Out grad_x) {
  for_gated_rows(threads, x, kind, [&](auto gated, auto element, Index row) {
    using T = decltype(element);
    gated.backward(grad.row<T>(row), x.row<T>(row), grad.width, grad_x.row<T>(row));
  });
}
