// Assigns items to bins by length. Ties go to the lower item and the lower bin, so every rank gets the same plan.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <optional>
#include <set>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace py = pybind11;

namespace {

using Lengths = std::vector<int64_t>;
using Bins = std::vector<std::vector<size_t>>;
using OpenBins = std::set<std::pair<int64_t, size_t>>;  // (sort key, bin)

size_t positive(const std::string& name, int64_t value) {
  if (value < 1) throw std::invalid_argument(name + " must be at least 1, got " + std::to_string(value));
  return value;
}

std::vector<size_t> longest_first(const Lengths& lengths) {
  for (int64_t length : lengths) {
    if (length < 0) throw std::invalid_argument("lengths must not be negative, got " + std::to_string(length));
  }
  std::vector<size_t> order(lengths.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](size_t a, size_t b) { return lengths[a] > lengths[b]; });
  return order;
}

Bins with_items_ascending(Bins bins) {
  for (auto& bin : bins) std::sort(bin.begin(), bin.end());
  return bins;
}

Bins pack_bins(const Lengths& lengths, int64_t capacity, std::optional<int64_t> max_items) {
  positive("capacity", capacity);
  const size_t item_limit = max_items ? positive("max_items", *max_items) : lengths.size();
  Bins bins;
  OpenBins by_room;
  for (size_t item : longest_first(lengths)) {
    int64_t room = capacity;
    size_t bin = bins.size();
    if (auto tightest = by_room.lower_bound({lengths[item], 0}); tightest != by_room.end()) {
      std::tie(room, bin) = *tightest;
      by_room.erase(tightest);
    } else {
      bins.emplace_back();
    }
    bins[bin].push_back(item);
    if (room >= lengths[item] && bins[bin].size() < item_limit) by_room.emplace(room - lengths[item], bin);
  }
  return with_items_ascending(std::move(bins));
}

Bins balance_bins(const Lengths& lengths, int64_t count, std::optional<int64_t> max_items) {
  Bins bins(count == 0 && lengths.empty() ? 0 : positive("count", count));
  const size_t item_limit = max_items ? positive("max_items", *max_items) : lengths.size();
  OpenBins by_load;
  for (size_t bin = 0; bin < bins.size(); ++bin) by_load.emplace(0, bin);
  for (size_t item : longest_first(lengths)) {
    if (by_load.empty()) {
      throw std::invalid_argument(std::to_string(lengths.size()) + " items do not fit in " + std::to_string(count) +
                                  " bins of at most " + std::to_string(item_limit));
    }
    const auto [load, bin] = *by_load.begin();
    by_load.erase(by_load.begin());
    bins[bin].push_back(item);
    if (bins[bin].size() < item_limit) by_load.emplace(load + lengths[item], bin);
  }
  return with_items_ascending(std::move(bins));
}

}  // namespace

PYBIND11_MODULE(_binning, module) {
  const py::call_guard<py::gil_scoped_release> without_gil;
  module.def("pack_bins", &pack_bins, py::arg("lengths"), py::arg("capacity"), py::arg("max_items") = py::none(),
             without_gil, "Best-fit decreasing. An item longer than `capacity` gets a bin alone.");
  module.def("balance_bins", &balance_bins, py::arg("lengths"), py::arg("count"), py::arg("max_items") = py::none(),
             without_gil, "Exactly `count` bins: longest item first, into the lightest bin with room for an item.");
}
