// How packed attention is divided among threads.
//
// The query heads that share a key head are interleaved: row r of a run is head r % group of token r / group. So a tile
// of rows spans few positions, wastes little on the causal diagonal, and reads each key once for the whole group.
#pragma once

#include "common.h"

namespace twinkle {

using QueryRun = std::tuple<Index, Index, std::vector<std::pair<Index, Index>>>;  // start, length, key ranges

// Consecutive rows of one run.
struct RunPiece {
  size_t run;
  Span rows;
};

using AttentionPart = std::vector<RunPiece>;

class AttentionProblem {
 public:
  AttentionProblem(std::vector<QueryRun> runs, Index heads, Index kv_heads, float scale, std::optional<Index> window);

  // Cuts the rows into parts of equal cost, at multiples of `step` rows. One task is one part for one key head.
  std::vector<AttentionPart> split(int threads, Index step) const;

  // Where a row's token is in its run's context.
  Index position(size_t run, Index row) const { return first_positions_[run] + row / group; }

  bool is_one_token(size_t run) const { return std::get<1>(runs_[run]) == 1; }

  // The context positions that any of these rows sees.
  Span visible(size_t run, Span rows) const {
    return {std::max<Index>(0, position(run, rows.begin) + 1 - window), position(run, rows.end - 1) + 1};
  }

  // A row's index in q seen as [tokens * heads, d].
  Index query_index(size_t run, Index row, Index kv_head) const {
    return ((std::get<0>(runs_[run]) + row / group) * kv_heads + kv_head) * group + row % group;
  }

  // The token in k of each position that the piece sees.
  std::vector<Index> key_tokens(const RunPiece& piece) const;

  const Index kv_heads, group, window;
  const float scale;

 private:
  std::vector<QueryRun> runs_;
  std::vector<Index> first_positions_;
};

}  // namespace twinkle
