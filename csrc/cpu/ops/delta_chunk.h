// The gated delta rule on one chunk of tokens, as fp32 matrix products. With S the state before the chunk:
//
//   error_i = v_i - from_start_i k_i S - sum over j < i of decay_ij (k_i . k_j) write_j
//   write_i = beta_i error_i
//   out_i   = from_start_i q_i S + sum over j <= i of decay_ij (q_i . k_j) write_j
//   S after = from_start_last S + sum over j of decay_last,j outer(k_j, write_j)
//
// A short chunk is filled with tokens that neither decay nor write, and widths are padded with zeros.

constexpr Index kDeltaChunk = 16;
constexpr Index kDeltaPadding = std::max(kLanes, kRowStep);

// A smaller decay counts as zero, which keeps slow denormal numbers out of the products.
constexpr float kSmallestDecay = 1e-20f;
constexpr float kUnitLengthEps = 1e-6f;

struct ZeroedScratch : Scratch {
  ZeroedScratch(Index rows, Index columns) : Scratch(rows, columns) { zero(rows); }
};

inline void transpose_into(Matrix to, Matrix from, Index rows, Index columns) {
  for (Index row = 0; row < rows; row += kLanes) {
    const float* pointers[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) pointers[lane] = from.row(row + lane);
    pack_transposed(pointers, kLanes, columns, to.from(0, row));
  }
}

inline void add_scaled(float* total, const float* part, Index size, float factor) {
  for (Index i = 0; i < size; i += kLanes) store(total + i, load(total + i) + load(part + i) * factor);
}

struct DeltaInputs {
  Index key_heads;
  In q, k, v, log_decay, beta, initial;

  Index heads() const { return beta.width; }
  Index group() const { return heads() / key_heads; }
  Index padded_width() const { return round_up(q.width, kDeltaPadding); }
  Index padded_value_width() const { return round_up(v.width, kDeltaPadding); }
};

// Matrices of 2 * C rows hold the queries' rows, then the keys'.
template <class T>
class DeltaChunk {
 public:
  explicit DeltaChunk(const DeltaInputs& inputs) : in(inputs) {}

  // Once for all value heads that share the key head.
  void load_keys(Span span, Index key_head) {
    tokens = span;
    for (Index row = 0; row < 2 * C; ++row) {
      if (row % C >= tokens.size()) {
        std::fill_n(qk.row(row), dk, 0.0f);
        continue;
      }
      const T* from = (row < C ? in.q : in.k).template row<T>((tokens.begin + row % C) * in.key_heads + key_head);
      unit_factor[row] = 1 / std::sqrt(dot(from, from, in.q.width) + kUnitLengthEps);
      store_scaled(qk.row(row), from, in.q.width, unit_factor[row] * (row < C ? scale : 1));
    }
    transpose_into(keys_t, keys(), C, dk);
    matmul<float, Result::overwrite>(qk.as_left(), keys_t, gram, 2 * C, C, dk);
  }

  void load_gates(Index value_head) {
    head = value_head;
    const auto flushed = [](float value) { return value < kSmallestDecay ? 0 : value; };
    for (Index i = 0; i < C; ++i) {
      const bool real = i < tokens.size();
      const float step = real ? flushed(std::exp(in.log_decay.row<float>(tokens.begin + i)[head])) : 1;
      beta[i] = real ? in.beta.row<float>(tokens.begin + i)[head] : 0;
      from_start[i] = flushed(i ? from_start[i - 1] * step : step);
      for (Index j = 0; j < i; ++j) decay[i][j] = flushed(decay[i - 1][j] * step);
      decay[i][i] = 1;
      for (Index j = 0; j <= i; ++j) mix.row(i)[j] = decay[i][j] * gram.row(i)[j];
      for (Index j = 0; j < i; ++j) mix.row(C + i)[j] = decay[i][j] * gram.row(C + i)[j];
    }
  }

  // Stores the errors, and the outputs if there is an `out`. `after` may be `state`.
  void advance(Matrix state, Matrix after, Matrix errors, Out out) {
    const Index first = out ? 0 : C;
    matmul<float, Result::overwrite>(qk.from(first).as_left(), state, reads.from(first), 2 * C - first, dv, dk);
    for (Index i = 0; i < C; ++i) {
      load_row(errors.row(i), in.v, i);
      for (Index column = 0; column < dv; column += kLanes) {
        Vec error = load(errors.row(i) + column) - from_start[i] * load(reads.row(C + i) + column);
        for (Index j = 0; j < i; ++j) error -= mix.row(C + i)[j] * load(writes.row(j) + column);
        store(errors.row(i) + column, error);
        store(writes.row(i) + column, error * beta[i]);
      }
    }
    if (out) {
      for (Index i = 0; i < C; ++i) store_scaled(reads.row(i), reads.row(i), dv, from_start[i]);
      matmul<float, Result::add>(mix.as_left(), writes, reads, C, dv, C);
      for (Index i = 0; i < tokens.size(); ++i) store_scaled(out.row<T>(value_row(i)), reads.row(i), in.v.width, 1);
    }
    for (Index i = 0; i < C; ++i) store_scaled(writes.row(i), writes.row(i), dv, to_end(i));
    store_scaled(after.data, state.data, dk * dv, from_start[C - 1]);
    matmul<float, Result::add>(keys().transposed(), writes, after, dk, dv, C);
  }

 protected:
  static constexpr Index C = kDeltaChunk;

  Matrix keys() const { return qk.from(C); }
  float to_end(Index i) const { return decay[C - 1][i]; }
  Index value_row(Index i) const { return (tokens.begin + i) * in.heads() + head; }

  void load_row(float* to, In values, Index i) const {
    std::fill_n(to, dv, 0.0f);
    if (i < tokens.size()) store_scaled(to, values.row<T>(value_row(i)), values.width, 1);
  }

  const DeltaInputs& in;
  const Index dk = in.padded_width(), dv = in.padded_value_width();
  const float scale = 1 / std::sqrt(static_cast<float>(in.q.width));
  Span tokens{};
  Index head = 0;
  float unit_factor[2 * C], beta[C], from_start[C], decay[C][C];
  const ZeroedScratch qk{2 * C, dk}, keys_t{dk, C}, gram{2 * C, C}, mix{2 * C, C}, reads{2 * C, dv}, writes{C, dv};
};

struct DeltaGradients {
  In out;
  Out q, k, v, log_decay, beta;
};

// For each chunk, last first: `load_keys`, then `load_gates` and `retreat` for each value head, then `finish_keys`.
template <class T>
class DeltaChunkGradient : public DeltaChunk<T> {
  using Base = DeltaChunk<T>;
  using Base::beta, Base::decay, Base::from_start, Base::to_end, Base::unit_factor, Base::scale, Base::value_row;
  using Base::C, Base::dk, Base::dv, Base::head, Base::in, Base::keys, Base::mix, Base::qk, Base::tokens, Base::writes;

 public:
  DeltaChunkGradient(const DeltaInputs& inputs, const DeltaGradients& gradients) : Base(inputs), grad(gradients) {}

  // Turns `grad_state` from the gradient of the state after the chunk into that of `state`, the one before it.
  void retreat(Matrix state, Matrix errors, Matrix grad_state) {
    solve_writes(errors, grad_state);
    // Products with a transposed state are made transposed, as the state is the larger operand.
    transpose_into(writes_t, writes, C, dv);
    matmul<float, Result::overwrite>(grad_reads.as_left(), writes_t, grad_mix, 2 * C, C, dv);
    for (Index row = 0; row < 2 * C; ++row) {
      store_scaled(grad_reads.row(row), grad_reads.row(row), dv, from_start[row % C]);
    }
    transpose_into(grad_reads_t, grad_reads, 2 * C, dv);
    matmul<float, Result::overwrite>(state.as_left(), grad_reads_t, through_state_t, dk, 2 * C, dv);
    matmul<float, Result::overwrite>(grad_state.as_left(), writes_t, through_state_t.from(0, 2 * C), dk, C, dv);
    transpose_into(through_state, through_state_t, dk, 3 * C);
    for (Index i = 0; i < C; ++i) {
      add_to(grad_qk.row(i), through_state.row(i), dk);
      add_to(grad_qk.row(C + i), through_state.row(C + i), dk);
      add_scaled(grad_qk.row(C + i), through_state.row(2 * C + i), dk, to_end(i));
      for (Index j = 0; j <= i; ++j) grad_gram.row(i)[j] += grad_mix.row(i)[j] * decay[i][j];
      for (Index j = 0; j < i; ++j) grad_gram.row(C + i)[j] += grad_mix.row(C + i)[j] * decay[i][j];
    }
    store_decay_gradient(from_start[C - 1] * dot(state.data, grad_state.data, dk * dv));
    store_scaled(grad_state.data, grad_state.data, dk * dv, from_start[C - 1]);
    matmul<float, Result::add>(qk.transposed(), grad_reads, grad_state, dk, dv, 2 * C);
  }

  void finish_keys(Index key_head) {
    matmul<float, Result::add>(grad_gram.as_left(), keys(), grad_qk, 2 * C, dk, C);
    matmul<float, Result::add>(grad_gram.transposed(), qk, grad_qk.from(C), C, dk, 2 * C);
    for (Index row = 0; row < 2 * C; ++row) {
      if (row % C >= tokens.size()) continue;
      const float length = row < C ? scale : 1;
      add_scaled(grad_qk.row(row), qk.row(row), dk, -dot(grad_qk.row(row), qk.row(row), dk) / (length * length));
      T* to = (row < C ? grad.q : grad.k).template row<T>((tokens.begin + row % C) * in.key_heads + key_head);
      store_scaled(to, grad_qk.row(row), in.q.width, unit_factor[row] * length);
    }
    grad_qk.zero(2 * C);
    grad_gram.zero(2 * C);
  }

 private:
  // Fills `writes`, and `grad_reads` with the outputs' gradient above the errors' negated one.
  void solve_writes(Matrix errors, Matrix grad_state) {
    const Matrix grad_writes = grad_reads.from(C);
    matmul<float, Result::overwrite>(keys().as_left(), grad_state, grad_writes, C, dv, dk);
    for (Index i = 0; i < C; ++i) {
      this->load_row(grad_reads.row(i), grad.out, i);
      store_scaled(writes.row(i), errors.row(i), dv, beta[i]);
      store_scaled(grad_writes.row(i), grad_writes.row(i), dv, to_end(i));
    }
    matmul<float, Result::add>(mix.transposed(), grad_reads, grad_writes, C, dv, C);
    for (Index i = C; i-- > 0;) {
      Vec grad_beta{};
      for (Index column = 0; column < dv; column += kLanes) {
        Vec total = load(grad_writes.row(i) + column);
        for (Index m = i + 1; m < C; ++m) total += mix.row(C + m)[i] * load(grad_writes.row(m) + column);
        grad_beta += total * load(errors.row(i) + column);
        store(grad_writes.row(i) + column, total * -beta[i]);
      }
      if (i >= tokens.size()) continue;
      grad.beta.row<float>(tokens.begin + i)[head] = sum_lanes(grad_beta);
      store_scaled(grad.v.row<T>(value_row(i)), grad_writes.row(i), in.v.width, -1);
    }
  }

  // A token's decay scales every path from before it to it or later. Summing only those, nothing has to cancel.
  void store_decay_gradient(float across_chunk) {
    float from_state = across_chunk, from_token[C];
    for (Index j = 0; j < C; ++j) from_token[j] = to_end(j) * dot(keys().row(j), through_state.row(2 * C + j), dk);
    for (Index i = C; i-- > 0;) {
      from_state += dot(qk.row(i), through_state.row(i), dk) + dot(qk.row(C + i), through_state.row(C + i), dk);
      float total = from_state;
      for (Index j = 0; j < i; ++j) {
        from_token[j] += grad_mix.row(i)[j] * mix.row(i)[j] + grad_mix.row(C + i)[j] * mix.row(C + i)[j];
        total += from_token[j];
      }
      if (i < tokens.size()) grad.log_decay.row<float>(tokens.begin + i)[head] = total;
    }
  }

  const DeltaGradients& grad;
  const ZeroedScratch grad_qk{2 * C, dk}, grad_gram{2 * C, C}, grad_mix{2 * C, C};
  const ZeroedScratch grad_reads{2 * C, dv}, grad_reads_t{dv, 2 * C}, writes_t{dv, C};
  // What reaches the queries and keys by reading the state, and the keys by writing to it.
  const ZeroedScratch through_state{3 * C, dk}, through_state_t{dk, 3 * C};
};
