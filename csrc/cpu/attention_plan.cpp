#include "attention_plan.h"

#include <stdexcept>

namespace twinkle {
namespace {

// Positions are compared in 32-bit lanes.
constexpr Index kMaxContext = Index{1} << 30;

// Packing a row and writing its result cost about as much as this many keys.
constexpr Index kRowOverheadInKeys = 48;

// Each part holds its own fp32 key gradients, so more parts cost memory.
constexpr Index kMaxTasksPerThread = 4;

}  // namespace

AttentionProblem::AttentionProblem(std::vector<QueryRun> runs, Index heads, Index kv_heads, float scale,
                                   std::optional<Index> window)
    : kv_heads(kv_heads),
      group(heads / kv_heads),
      window(std::min(window.value_or(kMaxContext), kMaxContext)),
      scale(scale),
      runs_(std::move(runs)) {
  for (const auto& [start, length, key_ranges] : runs_) {
    Index context = 0;
    for (const auto& range : key_ranges) context += range.second;
    if (context > kMaxContext) throw std::invalid_argument("a run's context is longer than 2^30 keys");
    first_positions_.push_back(context - length);
  }
}

std::vector<AttentionPart> AttentionProblem::split(int threads, Index step) const {
  std::vector<std::pair<RunPiece, double>> costed_steps;
  double total_cost = 0;
  for (size_t run = 0; run < runs_.size(); ++run) {
    const Index row_count = std::get<1>(runs_[run]) * group;
    for (Index row = 0; row < row_count; row += step) {
      const Span rows{row, std::min(row + step, row_count)};
      const double cost = rows.size() * (visible(run, rows).size() + kRowOverheadInKeys);
      costed_steps.push_back({{run, rows}, cost});
      total_cost += cost;
    }
  }

  // The fewest parts that give every thread the same number of tasks.
  const Index part_count =
      std::min(threads / std::gcd<Index>(threads, kv_heads), ceil_div(kMaxTasksPerThread * threads, kv_heads));
  std::vector<AttentionPart> parts;
  double done = 0;
  for (const auto& [piece, cost] : costed_steps) {
    if (done + cost / 2 >= total_cost * parts.size() / part_count) parts.emplace_back();
    AttentionPart& part = parts.back();
    if (!part.empty() && part.back().run == piece.run) {
      part.back().rows.end = piece.rows.end;
    } else {
      part.push_back(piece);
    }
    done += cost;
  }
  return parts;
}

std::vector<Index> AttentionProblem::key_tokens(const RunPiece& piece) const {
  const Span seen = visible(piece.run, piece.rows);
  std::vector<Index> tokens;
  tokens.reserve(seen.size());
  Index position = 0;
  for (const auto& [start, length] : std::get<2>(runs_[piece.run])) {
    const Index end = std::min(length, seen.end - position);
    for (Index i = std::max<Index>(0, seen.begin - position); i < end; ++i) tokens.push_back(start + i);
    position += length;
  }
  return tokens;
}

}  // namespace twinkle
