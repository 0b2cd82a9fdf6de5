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

// Writes `factor` times the weighted sum of the values, for `Vectors` groups of `count` columns from `first` on.
template <int Vectors, class T>
inline void mix_values(const float* weights, const std::vector<const T*>& values, Index first, int count, float factor,
                       T* out) {
  Vec sums[Vectors] = {};
  for (size_t key = 0; key < values.size(); ++key) {
#pragma GCC unroll 4
    for (int i = 0; i < Vectors; ++i) sums[i] += load(values[key] + first + i * kLanes, count) * weights[key];
  }
  for (int i = 0; i < Vectors; ++i) store(out + first + i * kLanes, sums[i] * factor, count);
}

template <class T>
std::vector<const T*> fetch_rows(In tensor, const std::vector<Index>& tokens, Index kv_heads, Index kv_head) {
  constexpr Index kPerCacheLine = 64 / sizeof(T);
  std::vector<const T*> rows;
  rows.reserve(round_up(tokens.size(), kLanes));
  for (const Index token : tokens) {
    rows.push_back(tensor.row<T>(token * kv_heads + kv_head));
    for (Index i = 0; i < tensor.width; i += kPerCacheLine) __builtin_prefetch(rows.back() + i, 0, 2);
  }
  return rows;
}

template <class T>
void attend_one_token(const AttentionProblem& problem, const RunPiece& piece, Index kv_head, In q, In k, In v, Out out,
                      Out log2_mass) {
  const std::vector<Index> tokens = problem.key_tokens(piece);
  const Index count = tokens.size();
  std::vector<const T*> keys = fetch_rows<T>(k, tokens, problem.kv_heads, kv_head);
  const std::vector<const T*> values = fetch_rows<T>(v, tokens, problem.kv_heads, kv_head);
  keys.resize(round_up(count, kLanes), keys.back());
  const Scratch query(1, padded_words<T>(q.width)), scores(1, count);
  for (Index row = piece.rows.begin; row < piece.rows.end; ++row) {
    const Index index = problem.query_index(piece.run, row, kv_head);
    const T* own = q.row<T>(index);
    pack_along(&own, 1, q.width, query);
    Vec peaks = splat(std::numeric_limits<float>::lowest()), masses{};
    for (Index key = 0; key < count; key += kLanes) {
      const Vec all = score_keys(query.data, &keys[key], q.width) * (problem.scale * kLog2E);
      const Vec score = keep_first(all, std::min<Index>(kLanes, count - key), -kInfinity);
      store(scores.data + key, score);
      peaks = max(score, peaks);
    }
    const float peak = max_lanes(peaks);
    for (Index key = 0; key < count; key += kLanes) {
      const Vec weights = exp2(load(scores.data + key) - peak);
      store(scores.data + key, weights);
      masses += weights;
    }
    const float mass = sum_lanes(masses);
    Index column = 0;
    for (; column + 4 * kLanes <= v.width; column += 4 * kLanes) {
      mix_values<4>(scores.data, values, column, kLanes, 1 / mass, out.row<T>(index));
    }
    for (; column < v.width; column += kLanes) {
      mix_values<1>(scores.data, values, column, std::min<Index>(kLanes, v.width - column), 1 / mass, out.row<T>(index));
    }
    log2_mass.at<float>(index) = peak + std::log2(mass);
  }
}
