// Finds what sequences begin with alike. `keys` has one row per element, and the sequences lie end to end in it.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <stdexcept>
#include <tuple>
#include <vector>

namespace py = pybind11;

namespace {

using Numbers = std::vector<int64_t>;
using Keys = py::array_t<int64_t, py::array::c_style>;

struct Sorted {
  Numbers starts, order;
  Numbers shared;  // by place in `order`: the elements that a sequence has in common with the one before
};

Sorted sort_sequences(const Keys& keys, const Numbers& lengths) {
  if (keys.ndim() != 2 || keys.shape(1) < 1) throw std::invalid_argument("keys must be [elements, width]");
  Sorted sorted{{0}, Numbers(lengths.size()), Numbers(lengths.size())};
  for (int64_t length : lengths) {
    if (length < 0 || length > keys.shape(0)) throw std::invalid_argument("a length is negative or past the keys");
    sorted.starts.push_back(sorted.starts.back() + length);
  }
  if (sorted.starts.back() != keys.shape(0)) throw std::invalid_argument("lengths must add up to the rows of keys");

  const int64_t width = keys.shape(1);
  const auto begin = [&](int64_t sequence) { return keys.data() + sorted.starts[sequence] * width; };
  std::iota(sorted.order.begin(), sorted.order.end(), 0);
  std::stable_sort(sorted.order.begin(), sorted.order.end(), [&](int64_t a, int64_t b) {
    return std::lexicographical_compare(begin(a), begin(a + 1), begin(b), begin(b + 1));
  });
  for (size_t place = 1; place < lengths.size(); ++place) {
    const int64_t a = sorted.order[place - 1], b = sorted.order[place];
    sorted.shared[place] = (std::mismatch(begin(a), begin(a + 1), begin(b), begin(b + 1)).first - begin(a)) / width;
  }
  return sorted;
}

std::tuple<Numbers, Numbers> sorted_prefixes(const Keys& keys, const Numbers& lengths) {
  Sorted sorted = sort_sequences(keys, lengths);
  return {sorted.order, sorted.shared};
}

// Sequences [first, end) of the sorted order, whose first `depth` elements are in the tree and end in `parent`.
struct Branch {
  size_t first, end;
  int64_t depth, parent;
};

std::tuple<Numbers, Numbers, Numbers, Numbers> prefix_tree(const Keys& keys, const Numbers& lengths, int64_t least) {
  if (least < 1) throw std::invalid_argument("least_shared must be at least 1");
  const auto [starts, order, shared] = sort_sequences(keys, lengths);
  Numbers sources, sizes, parents, leaves(lengths.size());
  std::vector<Branch> pending;
  if (!lengths.empty()) pending.push_back({0, lengths.size(), 0, -1});
  while (!pending.empty()) {
    auto [first, end, depth, parent] = pending.back();
    pending.pop_back();
    const bool alone = end - first == 1;
    const int64_t common = alone ? lengths[order[first]] : *std::min_element(&shared[first + 1], shared.data() + end);
    if (common - depth >= (alone ? 1 : least)) {
      sources.push_back(starts[order[first]] + depth);
      sizes.push_back(common - depth);
      parents.push_back(parent);
      parent = sizes.size() - 1;
      depth = common;
    }
    if (alone) {
      leaves[order[first]] = parent;
      continue;
    }
    for (size_t place = end; place-- > first;) {
      if (place == first || shared[place] == common) {
        pending.push_back({place, end, depth, parent});
        end = place;
      }
    }
  }
  return {sources, sizes, parents, leaves};
}

}  // namespace

PYBIND11_MODULE(_prefixes, module) {
  module.def("sorted_prefixes", &sorted_prefixes, py::arg("keys"), py::arg("lengths"),
             "The sequences in lexicographic order, and how many elements each shares with the one before it.");
  module.def("prefix_tree", &prefix_tree, py::arg("keys"), py::arg("lengths"), py::arg("least_shared"),
             "Each node's first row in `keys`, length and earlier parent or -1, and each sequence's last node. "
             "A common run shorter than `least_shared` is repeated in the branches that follow it.");
}
