// One task takes a family of segments through all chunks, for one key head and the value heads that share it.
// Only the inputs are kept for the backward pass, which first makes the state before each chunk again.

// Numbered sets of matrices, one for each value head of a group.
class MatrixSets {
 public:
  MatrixSets(Index sets, const DeltaInputs& in, Index rows)
      : group_(in.group()), rows_(rows), storage_(sets * group_ * rows, in.padded_value_width()) {}

  Matrix at(Index set, Index member = 0) const { return storage_.from((set * group_ + member) * rows_); }
  Index set_size() const { return group_ * rows_ * storage_.stride; }
  void zero(Index set) const { std::fill_n(at(set).data, set_size(), 0.0f); }

 private:
  const Index group_, rows_;
  const Scratch storage_;
};

inline Span tokens_of(const DeltaSegment& segment) { return {std::get<1>(segment), std::get<2>(segment)}; }
inline Index parent_of(const DeltaSegment& segment) { return std::get<3>(segment); }
inline Index chunk_count(const DeltaSegment& segment) { return ceil_div(tokens_of(segment).size(), kDeltaChunk); }

inline Span chunk_tokens(const DeltaSegment& segment, Index chunk) {
  const Span all = tokens_of(segment);
  return {all.begin + chunk * kDeltaChunk, std::min(all.end, all.begin + (chunk + 1) * kDeltaChunk)};
}

// Calls `body(row of the set, row of the caller's states)` for a segment and key head.
template <class Body>
void for_state_rows(const DeltaInputs& in, const DeltaSegment& segment, Index key_head, const MatrixSets& states,
                    Index set, In outside, const Body& body) {
  for (Index member = 0; member < in.group(); ++member) {
    const Index first = (std::get<0>(segment) * in.heads() + key_head * in.group() + member) * in.q.width;
    for (Index row = 0; row < in.q.width; ++row) body(states.at(set, member).row(row), outside.row<float>(first + row));
  }
}

inline void start_root(const DeltaInputs& in, const DeltaSegment& root, Index key_head, const MatrixSets& states) {
  states.zero(0);
  if (!in.initial) return;
  for_state_rows(in, root, key_head, states, 0, in.initial,
                 [&](float* own, const float* given) { std::copy_n(given, in.v.width, own); });
}

// Calls `work(next)` on each thread. `next(family, key_head)` claims a task, until there are none.
template <class Work>
void share_delta_tasks(int threads, const DeltaFamilies& families, Index key_heads, const Work& work) {
  const Index tasks = families.size() * key_heads;
  Index claimed = 0;
  const auto next = [&](const DeltaFamily*& family, Index& key_head) {
    const Index task = __atomic_fetch_add(&claimed, 1, __ATOMIC_RELAXED);
    if (task >= tasks) return false;
    family = &families[task / key_heads];
    key_head = task % key_heads;
    return true;
  };
  parallel_tasks(std::min<Index>(threads, tasks), threads, [&](Index) { work(next); });
}

template <class Measure>
Index largest_family(const DeltaFamilies& families, const Measure& measure) {
  Index largest = 0;
  for (const DeltaFamily& family : families) {
    Index size = 0;
    for (const DeltaSegment& segment : family) size += measure(segment);
    largest = std::max(largest, size);
  }
  return largest;
}

// Set `index` of `states` ends as the last state of that segment.
template <class T>
void scan_family(const DeltaInputs& in, const DeltaFamily& family, Index key_head, DeltaChunk<T>& chunk,
                 const MatrixSets& states, Matrix errors, Out out, Out final) {
  start_root(in, family[0], key_head, states);
  for (size_t index = 0; index < family.size(); ++index) {
    const DeltaSegment& segment = family[index];
    for (Index step = 0; step < chunk_count(segment); ++step) {
      const Index before = step == 0 && index > 0 ? parent_of(segment) : index;
      chunk.load_keys(chunk_tokens(segment, step), key_head);
      for (Index member = 0; member < in.group(); ++member) {
        chunk.load_gates(key_head * in.group() + member);
        chunk.advance(states.at(before, member), states.at(index, member), errors, out);
      }
    }
    if (!final) continue;
    for_state_rows(in, segment, key_head, states, index, final,
                   [&](const float* own, float* given) { std::copy_n(own, in.v.width, given); });
  }
}

// The family's chunks are numbered in order. Chunk n leaves its state in set n + 1, and the root starts from set 0.
template <class T>
void differentiate_family(const DeltaInputs& in, const DeltaFamily& family, Index key_head, DeltaChunkGradient<T>& chunk,
                          const MatrixSets& states, const MatrixSets& errors, const MatrixSets& grad_states) {
  std::vector<Index> firsts{0};
  for (const DeltaSegment& segment : family) firsts.push_back(firsts.back() + chunk_count(segment));
  const auto for_members = [&](Index index, Index number, const auto& body) {
    const Index step = number - firsts[index];
    chunk.load_keys(chunk_tokens(family[index], step), key_head);
    for (Index member = 0; member < in.group(); ++member) {
      chunk.load_gates(key_head * in.group() + member);
      body(member, states.at(step == 0 ? firsts[parent_of(family[index]) + 1] : number, member));
    }
  };

  const Rows no_output;
  start_root(in, family[0], key_head, states);
  for (size_t index = 0; index < family.size(); ++index) {
    grad_states.zero(index);
    for (Index number = firsts[index]; number < firsts[index + 1]; ++number) {
      for_members(index, number, [&](Index member, Matrix before) {
        chunk.advance(before, states.at(number + 1, member), errors.at(number, member), no_output);
      });
    }
  }
  for (Index index = family.size(); index-- > 0;) {
    for (Index number = firsts[index + 1]; number-- > firsts[index];) {
      for_members(index, number, [&](Index member, Matrix before) {
        chunk.retreat(before, errors.at(number, member), grad_states.at(index, member));
      });
      chunk.finish_keys(key_head);
    }
    if (index == 0) break;
    add_to(grad_states.at(parent_of(family[index])).data, grad_states.at(index).data, grad_states.set_size());
  }
}

void delta_forward(int threads, const DeltaFamilies& families, Index key_heads, In q, In k, In v, In log_decay, In beta,
                   In initial, Out out, Out final) {
  const DeltaInputs in{key_heads, q, k, v, log_decay, beta, initial};
  const Index segments = largest_family(families, [](const DeltaSegment&) { return 1; });
  with_element_type(q, [&](auto element) {
    share_delta_tasks(threads, families, key_heads, [&](const auto& next) {
      DeltaChunk<decltype(element)> chunk(in);
      const MatrixSets states(segments, in, in.padded_width()), errors(1, in, kDeltaChunk);
      const DeltaFamily* family;
      for (Index key_head; next(family, key_head);) {
        scan_family(in, *family, key_head, chunk, states, errors.at(0), out, final);
      }
    });
  });
}

void delta_backward(int threads, const DeltaFamilies& families, Index key_heads, In q, In k, In v, In log_decay,
                    In beta, In initial, In grad_out, Out grad_q, Out grad_k, Out grad_v, Out grad_log_decay,
                    Out grad_beta) {
  const DeltaInputs in{key_heads, q, k, v, log_decay, beta, initial};
  const DeltaGradients grad{grad_out, grad_q, grad_k, grad_v, grad_log_decay, grad_beta};
  const Index segments = largest_family(families, [](const DeltaSegment&) { return 1; });
  const Index chunks = largest_family(families, chunk_count), width = in.padded_width();
  with_element_type(q, [&](auto element) {
    share_delta_tasks(threads, families, key_heads, [&](const auto& next) {
      DeltaChunkGradient<decltype(element)> chunk(in, grad);
      const MatrixSets states(chunks + 1, in, width), errors(chunks, in, kDeltaChunk), grad_states(segments, in, width);
      const DeltaFamily* family;
      for (Index key_head; next(family, key_head);) {
        differentiate_family(in, *family, key_head, chunk, states, errors, grad_states);
      }
    });
  });
}
