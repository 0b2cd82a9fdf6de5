// Attention for a run of one token, as in sampling. Its few rows would leave most of a tile's lanes empty, so here each
// lane has a key, and keys and values are read where they lie.

constexpr Index kMaxOneTokenRows = 8;

// Lane i of the result is the sum of the lanes of `parts[i]`.
__attribute__((always_inline)) inline Vec sum_each(Vec (&parts)[kLanes]) {
#pragma GCC unroll 4
  for (int half = kLanes / 2; half > 0; half /= 2) {
#pragma GCC unroll 8
    for (int i = 0; i < half; ++i) {
      parts[i] = zip_lanes<0>(parts[i], parts[i + half], AllLanes{}) +
                 zip_lanes<kLanes / 2>(parts[i], parts[i + half], AllLanes{});
    }
  }
  return parts[0];
}

// The products of a packed query with the next kLanes keys.
template <class T>
inline Vec score_keys(const float* query, const T* const* keys, Index width) {
  using Word = Words<kPerWord<T>>;
  Vec parts[kLanes] = {};
  for (Index first = 0; first < width; first += kLanes * kPerWord<T>) {
    const Vec words = load(query + first / kPerWord<T>);
    const int count = std::min<Index>(width - first, kLanes * kPerWord<T>);
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; ++lane) {
      parts[lane] = Word::multiply_add(parts[lane], words, Word::load_along(keys[lane] + first, count));
    }
  }
  return sum_each(parts);
}

// For `Heads` consecutive rows of `weights` and `out`, the weighted sum of `Vectors` x `count` columns of the values.
template <int Heads, int Vectors, class T>
inline void mix_values(Matrix weights, const std::vector<const T*>& values, Index first, int count, Matrix out) {
  Vec sums[Heads][Vectors] = {};
  for (size_t key = 0; key < values.size(); ++key) {
#pragma GCC unroll 4
    for (int i = 0; i < Vectors; ++i) {
      const Vec value = load(values[key] + first + i * kLanes, count);
#pragma GCC unroll 4
      for (int head = 0; head < Heads; ++head) sums[head][i] += value * weights.row(head)[key];
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < Heads * Vectors; ++i) {
    store(out.row(i / Vectors) + first + i % Vectors * kLanes, sums[i / Vectors][i % Vectors]);
  }
}

// As many heads at once as have room in the registers, so that they share the loads.
template <class T, int Heads = kAccumulators / 4>
void mix_heads(Matrix weights, const std::vector<const T*>& values, Index heads, Index width, Matrix out) {
  for (; heads >= Heads; heads -= Heads, weights = weights.from(Heads), out = out.from(Heads)) {
    Index column = 0;
    for (; column + 4 * kLanes <= width; column += 4 * kLanes) {
      mix_values<Heads, 4>(weights, values, column, kLanes, out);
    }
    for (; column < width; column += kLanes) {
      mix_values<Heads, 1>(weights, values, column, std::min<Index>(kLanes, width - column), out);
    }
  }
  if constexpr (Heads > 1) mix_heads<T, Heads - 1>(weights, values, heads, width, out);
}

template <class T>
std::vector<const T*> fetch_rows(In tensor, const std::vector<Index>& tokens, Index kv_heads, Index kv_head) {
  constexpr Index kPerCacheLine = 64 / sizeof(T);
  const T* const first = tensor.row<T>(kv_head);
  const Index width = tensor.width, stride = tensor.count > kv_heads ? tensor.row<T>(kv_heads + kv_head) - first : 0;
  std::vector<const T*> rows(tokens.size());
  for (size_t key = 0; key < tokens.size(); ++key) {
    const T* const row = rows[key] = first + tokens[key] * stride;
    for (Index i = 0; i < width; i += kPerCacheLine) __builtin_prefetch(row + i, 0, 2);
  }
  return rows;
}

template <class T>
void attend_one_token(const AttentionProblem& problem, const RunPiece& piece, Index kv_head, In q, In k, In v,
                      Out out) {
  const std::vector<Index> tokens = problem.key_tokens(piece);
  const Index count = tokens.size();
  std::vector<const T*> keys = fetch_rows<T>(k, tokens, problem.kv_heads, kv_head);
  const std::vector<const T*> values = fetch_rows<T>(v, tokens, problem.kv_heads, kv_head);
  keys.resize(round_up(count, kLanes), keys.back());
  const Index heads = piece.rows.size();
  const Scratch query(1, padded_words<T>(q.width)), weights(heads, count), sums(heads, v.width);
  const auto index_of = [&](Index head) { return problem.query_index(piece.run, piece.rows.begin + head, kv_head); };
  float masses[kMaxOneTokenRows];
  for (Index head = 0; head < heads; ++head) {
    const T* own = q.row<T>(index_of(head));
    float* const scores = weights.row(head);
    pack_along(&own, 1, q.width, query);
    Vec peaks = splat(std::numeric_limits<float>::lowest()), total{};
    for (Index key = 0; key < count; key += kLanes) {
      const Vec all = score_keys(query.data, &keys[key], q.width);
      const Vec score = keep_first(all, std::min<Index>(kLanes, count - key), -kInfinity);
      store(scores + key, score);
      peaks = max(score, peaks);
    }
    const float peak = max_lanes(peaks);
    for (Index key = 0; key < count; key += kLanes) {
      const Vec weight = exp2((load(scores + key) - peak) * (problem.scale * kLog2E));
      store(scores + key, weight);
      total += weight;
    }
    masses[head] = sum_lanes(total);
  }
  mix_heads(weights, values, heads, v.width, sums);
  for (Index head = 0; head < heads; ++head) {
    store_scaled(out.row<T>(index_of(head)), sums.row(head), v.width, 1 / masses[head]);
  }
}
