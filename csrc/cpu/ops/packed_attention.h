// Flash-style attention. Scores are held as [key][query row], with a query in each lane, so the softmax needs no
// reduction across lanes. Every run works on its own zero-padded copy of its keys, so a NaN cannot reach another run.
//
// `softmax` has each row's highest score and the log2 of its mass. Both passes subtract that score before they scale,
// which is exact: some models' scores reach 1e5, where weights that differ by a rounding spoil the gradients.

constexpr Index kTileRows = 2 * kLanes;
constexpr Index kBlockKeys = 64;

// The tiles of a panel take turns on each block of keys while it is in cache.
constexpr Index kPanelTiles = 128 / kTileRows;

// One key head's view of a piece of a run. Keys are numbered from the first one that the piece sees.
struct HeadPiece {
  HeadPiece(const AttentionProblem& problem, const RunPiece& piece, Index kv_head)
      : problem(problem),
        run(piece.run),
        rows(piece.rows),
        kv_head(kv_head),
        first_position(problem.visible(run, rows).begin),
        key_tokens(problem.key_tokens(piece)),
        padded_keys(round_up(key_tokens.size(), kRowStep)) {}

  template <class T>
  std::vector<const T*> key_rows(const Rows& tensor) const {
    std::vector<const T*> pointers(padded_keys, nullptr);
    for (size_t key = 0; key < key_tokens.size(); ++key) {
      pointers[key] = tensor.row<T>(key_tokens[key] * problem.kv_heads + kv_head);
    }
    return pointers;
  }

  const AttentionProblem& problem;
  size_t run;
  Span rows;
  Index kv_head, first_position;
  std::vector<Index> key_tokens;
  Index padded_keys;
};

// Up to kTileRows query rows, and which keys they see.
class QueryTile {
 public:
  void place(const HeadPiece& piece, Index first_row) {
    const AttentionProblem& problem = piece.problem;
    count = std::min(kTileRows, piece.rows.end - first_row);
    window_ = problem.window;
    for (Index lane = 0; lane < kTileRows; ++lane) {
      const Index row = first_row + std::min(lane, count - 1);
      indices[lane] = problem.query_index(piece.run, row, piece.kv_head);
      own_keys_[lane] = problem.position(piece.run, row) - piece.first_position;
    }
    const Index first_own = own_keys_[0], last_own = own_keys_[kTileRows - 1];
    keys = {std::max<Index>(0, first_own + 1 - window_) / kRowStep * kRowStep, round_up(last_own + 1, kRowStep)};
    seen_by_all_ = {last_own + 1 - window_, first_own + 1};
  }

  template <class T>
  void find_rows(const Rows& tensor, const T* (&pointers)[kTileRows]) const {
    for (Index lane = 0; lane < kTileRows; ++lane)
      pointers[lane] = lane < count ? tensor.row<T>(indices[lane]) : nullptr;
  }

  // Replaces the lanes of one half of the tile that may not see `key`.
  Vec mask(Vec value, Index key, int half, float fill) const {
    if (key >= seen_by_all_.begin && key < seen_by_all_.end) return value;
    BitsVec own_keys;
    std::memcpy(&own_keys, own_keys_ + half * kLanes, sizeof(own_keys));
    // The distance to a later key wraps around, so one comparison covers both ends.
    return own_keys - static_cast<uint32_t>(key) < static_cast<uint32_t>(window_) ? value : splat(fill);
  }

  Index count;
  Index indices[kTileRows];
  Span keys;

 private:
  uint32_t own_keys_[kTileRows];
  Span seen_by_all_;
  Index window_;
};

// Drives a pass over a piece: `begin(tile)`, then `step(tile, keys)` for each block that it sees, then `finish(tile)`.
template <class Pass>
void sweep(const HeadPiece& piece, Pass& pass) {
  for (Index row = piece.rows.begin; row < piece.rows.end; row += kPanelTiles * kTileRows) {
    const Index tiles = std::min(kPanelTiles, ceil_div(piece.rows.end - row, kTileRows));
    for (Index tile = 0; tile < tiles; ++tile) {
      pass.panel[tile].place(piece, row + tile * kTileRows);
      pass.begin(pass.panel[tile]);
    }
    for (Index key = pass.panel[0].keys.begin; key < pass.panel[tiles - 1].keys.end; key += kBlockKeys) {
      for (Index tile = 0; tile < tiles; ++tile) {
        const Span seen = pass.panel[tile].keys;
        const Span block{std::max(key, seen.begin), std::min(key + kBlockKeys, seen.end)};
        if (block.size() > 0) pass.step(pass.panel[tile], block);
      }
    }
    for (Index tile = 0; tile < tiles; ++tile) pass.finish(pass.panel[tile]);
  }
}

inline Index max_padded_keys(const AttentionProblem& problem, const AttentionPart& part) {
  Index most = 0;
  for (const RunPiece& piece : part) most = std::max(most, problem.visible(piece.run, piece.rows).size());
  return round_up(most, kRowStep);
}

template <class T>
class AttentionForward {
 public:
  struct Tile : QueryTile {
    Tile(Index width, Index value_width)
        : q_transposed(padded_words<T>(width), kTileRows), out(kTileRows, value_width) {}
    Scratch q_transposed, out;
    float peak[kTileRows], mass[kTileRows];
  };

  AttentionForward(float scale, Index max_keys, In q, In k, In v, Out out, Out softmax)
      : log2_scale_(scale * kLog2E),
        q_(q),
        k_(k),
        v_(v),
        out_(out),
        softmax_(softmax),
        k_along_(max_keys, padded_words<T>(k.width)),
        v_across_(max_keys / kPerWord<T>, v.width) {
    for (Index tile = 0; tile < kPanelTiles; ++tile) panel.emplace_back(k.width, v.width);
  }

  void run(const HeadPiece& piece) {
    pack_along(piece.key_rows<T>(k_).data(), piece.padded_keys, k_.width, k_along_);
    pack_across(piece.key_rows<T>(v_).data(), piece.padded_keys, v_.width, v_across_);
    sweep(piece, *this);
  }

  void begin(Tile& tile) {
    const T* rows[kTileRows];
    tile.find_rows(q_, rows);
    pack_transposed(rows, kTileRows, q_.width, tile.q_transposed);
    tile.out.zero(kTileRows);
    // Finite, because a window can hide a whole block from a row and -inf minus -inf is NaN.
    std::fill_n(tile.peak, kTileRows, std::numeric_limits<float>::lowest());
    std::fill_n(tile.mass, kTileRows, 0.0f);
  }

  void step(Tile& tile, Span keys) {
    matmul<T, Result::overwrite>(k_along_.from(keys.begin).as_left(), tile.q_transposed, scores_, keys.size(),
                                 kTileRows, k_.width);
    float decay[kTileRows];
    for (int half = 0; half < 2; ++half) store(decay + half * kLanes, fold_scores(tile, keys, half));
    if (keys.begin != tile.keys.begin) {
      for (Index row = 0; row < tile.count; ++row) {
        if (decay[row] != 1) store_scaled(tile.out.row(row), tile.out.row(row), tile.out.stride, decay[row]);
      }
    }
    matmul<T, Result::add>(weights_.transposed(), v_across_.from(keys.begin / kPerWord<T>), tile.out,
                           round_up(tile.count, kRowStep), tile.out.stride, keys.size());
  }

  void finish(Tile& tile) {
    for (Index row = 0; row < tile.count; ++row) {
      store_scaled(out_.row<T>(tile.indices[row]), tile.out.row(row), out_.width, 1 / tile.mass[row]);
      if (!softmax_) continue;
      float* const saved = softmax_.row<float>(tile.indices[row]);
      saved[0] = tile.peak[row];
      saved[1] = std::log2(tile.mass[row]);
    }
  }

  std::vector<Tile> panel;

 private:
  // One online-softmax step, from `scores_` to `weights_`. Returns the factor by which earlier sums shrank.
  Vec fold_scores(Tile& tile, Span keys, int half) {
    const Index lane = half * kLanes;
    float* const scores = scores_.data + lane;
    float* const weights = weights_.data + lane;
    const float log2_scale = log2_scale_;
    const Vec old_peak = load(tile.peak + lane);
    Vec peak = old_peak;
    for (Index key = 0; key < keys.size(); ++key) {
      const Vec score = tile.mask(load(scores + key * kTileRows), keys.begin + key, half, -kInfinity);
      store(scores + key * kTileRows, score);
      peak = max(score, peak);
    }
    Vec mass{};
    for (Index key = 0; key < keys.size(); key += 2) {
      const Vec first = exp2((load(scores + key * kTileRows) - peak) * log2_scale);
      const Vec second = exp2((load(scores + (key + 1) * kTileRows) - peak) * log2_scale);
      mass += first + second;
      Words<kPerWord<T>>::store_across(weights + key / kPerWord<T> * kTileRows, kTileRows, first, second);
    }
    const Vec decay = exp2((old_peak - peak) * log2_scale);
    store(tile.peak + lane, peak);
    store(tile.mass + lane, load(tile.mass + lane) * decay + mass);
    return decay;
  }

  const float log2_scale_;
  const Rows &q_, &k_, &v_, &out_, &softmax_;
  Scratch k_along_, v_across_;
  Scratch scores_{kBlockKeys, kTileRows}, weights_{kBlockKeys / kPerWord<T>, kTileRows};
};

// One task's fp32 share of the gradients of k and v, side by side, for the key tokens in `tokens`.
struct KeyGradients {
  Span tokens{0, 0};
  Index width = 0;
  Buffer sums;

  void allocate(const AttentionProblem& problem, const AttentionPart& part, Index row_width) {
    tokens = {std::numeric_limits<Index>::max(), 0};
    for (const RunPiece& piece : part) {
      for (Index token : problem.key_tokens(piece)) {
        tokens = {std::min(tokens.begin, token), std::max(tokens.end, token + 1)};
      }
    }
    width = row_width;
    sums = Buffer(tokens.size() * width);
    std::memset(sums, 0, tokens.size() * width * sizeof(float));
  }

  bool holds(Index token) const { return token >= tokens.begin && token < tokens.end; }
  float* row(Index token) const { return sums + (token - tokens.begin) * width; }
};

template <class T>
class AttentionBackward {
 public:
  struct Tile : QueryTile {
    Tile(Index width, Index value_width)
        : q_transposed(padded_words<T>(width), kTileRows),
          grad_out_transposed(padded_words<T>(value_width), kTileRows),
          q_across(kTileRows / kPerWord<T>, width),
          grad_out_across(kTileRows / kPerWord<T>, value_width),
          grad_q(kTileRows, width) {}
    Scratch q_transposed, grad_out_transposed, q_across, grad_out_across, grad_q;
    float peak[kTileRows], log2_mass[kTileRows], mean_grad_weight[kTileRows];
  };

  AttentionBackward(float scale, Index max_keys, In q, In k, In v, In out, In softmax, In grad_out, Out grad_q)
      : scale_(scale),
        q_(q),
        k_(k),
        v_(v),
        out_(out),
        softmax_(softmax),
        grad_out_(grad_out),
        grad_q_(grad_q),
        k_along_(max_keys, padded_words<T>(k.width)),
        v_along_(max_keys, padded_words<T>(v.width)),
        k_across_(max_keys / kPerWord<T>, k.width),
        grad_k_(max_keys, k.width),
        grad_v_(max_keys, v.width) {
    for (Index tile = 0; tile < kPanelTiles; ++tile) panel.emplace_back(k.width, v.width);
  }

  // Writes the piece's rows of q's gradient, and adds to `totals` (k's is not yet scaled).
  void run(const HeadPiece& piece, const KeyGradients& totals) {
    const std::vector<const T*> k_rows = piece.key_rows<T>(k_);
    pack_along(k_rows.data(), piece.padded_keys, k_.width, k_along_);
    pack_across(k_rows.data(), piece.padded_keys, k_.width, k_across_);
    pack_along(piece.key_rows<T>(v_).data(), piece.padded_keys, v_.width, v_along_);
    grad_k_.zero(piece.padded_keys);
    grad_v_.zero(piece.padded_keys);
    sweep(piece, *this);
    for (size_t key = 0; key < piece.key_tokens.size(); ++key) {
      float* total = totals.row(piece.key_tokens[key]);
      add_to(total, grad_k_.row(key), k_.width);
      add_to(total + k_.width, grad_v_.row(key), v_.width);
    }
  }

  void begin(Tile& tile) {
    const T* rows[kTileRows];
    tile.find_rows(q_, rows);
    pack_transposed(rows, kTileRows, q_.width, tile.q_transposed);
    pack_across(rows, kTileRows, q_.width, tile.q_across);
    tile.find_rows(grad_out_, rows);
    pack_transposed(rows, kTileRows, v_.width, tile.grad_out_transposed);
    pack_across(rows, kTileRows, v_.width, tile.grad_out_across);
    for (Index row = 0; row < kTileRows; ++row) {
      const Index index = tile.indices[row];
      // An infinite mass gives the padding rows zero weights.
      tile.log2_mass[row] = rows[row] ? softmax_.row<float>(index)[1] : kInfinity;
      tile.peak[row] = softmax_.row<float>(index)[0];
      tile.mean_grad_weight[row] = rows[row] ? dot(rows[row], out_.row<const T>(index), v_.width) : 0;
    }
    tile.grad_q.zero(kTileRows);
  }

  void step(Tile& tile, Span keys) {
    const Index first = keys.begin, count = keys.size(), rows = round_up(tile.count, kRowStep);
    matmul<T, Result::overwrite>(k_along_.from(first).as_left(), tile.q_transposed, scores_, count, kTileRows,
                                 k_.width);
    matmul<T, Result::overwrite>(v_along_.from(first).as_left(), tile.grad_out_transposed, grad_weights_, count,
                                 kTileRows, v_.width);
    differentiate_scores(tile, keys);
    matmul<T, Result::add>(weights_along_.as_left(), tile.grad_out_across, grad_v_.from(first), count, grad_v_.stride,
                           rows);
    matmul<T, Result::add>(grad_scores_along_.as_left(), tile.q_across, grad_k_.from(first), count, grad_k_.stride,
                           rows);
    matmul<T, Result::add>(grad_scores_across_.transposed(), k_across_.from(first / kPerWord<T>), tile.grad_q, rows,
                           tile.grad_q.stride, count);
  }

  void finish(Tile& tile) {
    for (Index row = 0; row < tile.count; ++row) {
      store_scaled(grad_q_.row<T>(tile.indices[row]), tile.grad_q.row(row), q_.width, scale_);
    }
  }

  std::vector<Tile> panel;

 private:
  static constexpr Index kTileWords = kTileRows / kPerWord<T>;

  // From `scores_` and `grad_weights_` to the three packed operands of the gradients' products.
  void differentiate_scores(const Tile& tile, Span keys) {
    using Word = Words<kPerWord<T>>;
    const float log2_scale = scale_ * kLog2E;
    for (Index pair = 0; pair < keys.size(); pair += 2) {
      Vec grads[2][2];
#pragma GCC unroll 2
      for (int member = 0; member < 2; ++member) {
        const Index key = pair + member;
        Vec weights[2];
#pragma GCC unroll 2
        for (int half = 0; half < 2; ++half) {
          const Index lane = half * kLanes, at = key * kTileRows + lane;
          const Vec below_peak = load(scores_.data + at) - load(tile.peak + lane);
          const Vec exponent = below_peak * log2_scale - load(tile.log2_mass + lane);
          weights[half] = exp2(tile.mask(exponent, keys.begin + key, half, -kInfinity));
          grads[member][half] = weights[half] * (load(grad_weights_.data + at) - load(tile.mean_grad_weight + lane));
        }
        Word::store_along(weights_along_.data + key * kTileWords, weights[0], weights[1]);
        Word::store_along(grad_scores_along_.data + key * kTileWords, grads[member][0], grads[member][1]);
      }
      float* across = grad_scores_across_.data + pair / kPerWord<T> * kTileRows;
      Word::store_across(across, kTileRows, grads[0][0], grads[1][0]);
      Word::store_across(across + kLanes, kTileRows, grads[0][1], grads[1][1]);
    }
  }

  const float scale_;
  const Rows &q_, &k_, &v_, &out_, &softmax_, &grad_out_, &grad_q_;
  Scratch k_along_, v_along_, k_across_, grad_k_, grad_v_;
  Scratch scores_{kBlockKeys, kTileRows}, grad_weights_{kBlockKeys, kTileRows};
  Scratch weights_along_{kBlockKeys, kTileWords}, grad_scores_along_{kBlockKeys, kTileWords};
  Scratch grad_scores_across_{kBlockKeys / kPerWord<T>, kTileRows};
};

// Sums the tasks' shares in task order, so the result does not depend on which thread finished first.
template <class T>
void merge_key_gradients(int threads, const AttentionProblem& problem, const std::vector<KeyGradients>& shares,
                         Out grad_k, Out grad_v) {
  const Index width = grad_k.width + grad_v.width;
  parallel_chunks(grad_k.count, width, threads, [&](Index begin, Index end, Index) {
    const Scratch total(1, width);
    for (Index row = begin; row < end; ++row) {
      const Index token = row / problem.kv_heads;
      total.zero(1);
      for (size_t task = row % problem.kv_heads; task < shares.size(); task += problem.kv_heads) {
        if (shares[task].holds(token)) add_to(total.data, shares[task].row(token), width);
      }
      store_scaled(grad_k.row<T>(row), total.data, grad_k.width, problem.scale);
      store_scaled(grad_v.row<T>(row), total.data + grad_k.width, grad_v.width, 1);
    }
  });
}

void attention_forward(int threads, const AttentionProblem& problem, In q, In k, In v, Out out, Out softmax) {
  const std::vector<AttentionPart> parts = problem.split(threads, kTileRows);
  with_element_type(q, [&](auto element) {
    parallel_tasks(parts.size() * problem.kv_heads, threads, [&](Index task) {
      const AttentionPart& part = parts[task / problem.kv_heads];
      AttentionForward<decltype(element)> pass(problem.scale, max_padded_keys(problem, part), q, k, v, out, softmax);
      for (const RunPiece& piece : part) {
        // That path sums each score in another order than the backward pass would.
        if (!softmax && problem.is_one_token(piece.run) && problem.group <= kMaxOneTokenRows) {
          attend_one_token<decltype(element)>(problem, piece, task % problem.kv_heads, q, k, v, out);
        } else {
          pass.run(HeadPiece(problem, piece, task % problem.kv_heads));
        }
      }
    });
  });
}

void attention_backward(int threads, const AttentionProblem& problem, In q, In k, In v, In out, In softmax,
                        In grad_out, Out grad_q, Out grad_k, Out grad_v) {
  const std::vector<AttentionPart> parts = problem.split(threads, kTileRows);
  std::vector<KeyGradients> shares(parts.size() * problem.kv_heads);
  with_element_type(q, [&](auto element) {
    using T = decltype(element);
    parallel_tasks(shares.size(), threads, [&](Index task) {
      const AttentionPart& part = parts[task / problem.kv_heads];
      shares[task].allocate(problem, part, k.width + v.width);
      AttentionBackward<T> pass(problem.scale, max_padded_keys(problem, part), q, k, v, out, softmax, grad_out,
                                grad_q);
      for (const RunPiece& piece : part) pass.run(HeadPiece(problem, piece, task % problem.kv_heads), shares[task]);
    });
    merge_key_gradients<T>(threads, problem, shares, grad_k, grad_v);
  });
}
