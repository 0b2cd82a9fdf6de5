template <class T>
inline void rotate_row(const T* x, const float* cos, const float* sin, Index half, Index width, float direction,
                       T* out) {
  for_lanes(half, [=](Index i, int count) {
    const Vec first = load(x + i, count), second = load(x + half + i, count);
    const Vec cosine = load(cos + i, count), sine = load(sin + i, count) * direction;
    store(out + i, first * cosine - second * sine, count);
    store(out + half + i, second * cosine + first * sine, count);
  });
  std::copy(x + 2 * half, x + width, out + 2 * half);
}

void rope(int threads, In x, In cos, In sin, float direction, Out out) {
  if (x.count == 0) return;
  const Index heads = x.count / cos.count;
  with_element_type(x, [&](auto element) {
    using T = decltype(element);
    parallel_chunks(cos.count, heads * x.width, threads, [&](Index begin, Index end, Index) {
      for (Index token = begin; token < end; ++token) {
        const float *cosines = cos.row<float>(token), *sines = sin.row<float>(token);
        for (Index row = token * heads; row < (token + 1) * heads; ++row) {
          rotate_row(x.row<T>(row), cosines, sines, cos.width, x.width, direction, out.row<T>(row));
        }
      }
    });
  });
}
