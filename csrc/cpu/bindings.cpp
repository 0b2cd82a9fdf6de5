// twinkle_kernels._cpu. Tensors are read through their Python methods, so nothing here links libtorch.
// Shapes and dtypes are not checked again: only twinkle_kernels.backends.cpu may call these functions.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <stdexcept>
#include <string>

#include "kernels.h"

namespace py = pybind11;
using namespace twinkle;

namespace {

Rows rows_of(py::handle tensor) {
  const auto shape = tensor.attr("shape").cast<std::vector<Index>>();
  const auto strides = tensor.attr("stride")().cast<std::vector<Index>>();
  Rows rows;
  rows.data = reinterpret_cast<void*>(tensor.attr("data_ptr")().cast<uintptr_t>());
  rows.element_size = tensor.attr("element_size")().cast<Index>();
  rows.width = shape.at(shape.size() - 1);

  Rows::Axis outer{1, 0};
  for (size_t axis = shape.size() - 1; axis-- > 0;) {
    rows.count *= shape[axis];
    if (outer.size == 1) {
      outer = {shape[axis], strides[axis]};
    } else if (shape[axis] == 1 || strides[axis] == outer.size * outer.stride) {
      outer.size *= shape[axis];
    } else {
      rows.inner_axes.push_back(std::exchange(outer, {shape[axis], strides[axis]}));
    }
  }
  rows.outer_stride = outer.stride;
  if (rows.count > 0 && rows.width > 1 && strides.back() != 1) {
    throw std::invalid_argument("a CPU kernel needs a dense last dimension");
  }
  return rows;
}

py::dict supported_kernels() {
  py::dict best_first;
  const auto add = [&](const char* name, const Kernels& kernels) {
    best_first[name] = py::cast(&kernels, py::return_value_policy::reference);
  };
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    add("avx512", avx512::kKernels);
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) add("avx2", avx2::kKernels);
#endif
  add("baseline", baseline::kKernels);
  return best_first;
}

template <class... Args>
void bind(py::class_<Kernels>& type, const char* name, void (*Kernels::*kernel)(Args...)) {
  type.def(
      name, [kernel](const Kernels& kernels, Args... args) { (kernels.*kernel)(args...); },
      py::call_guard<py::gil_scoped_release>());
}

}  // namespace

template <>
struct pybind11::detail::type_caster<Rows> {
  PYBIND11_TYPE_CASTER(Rows, const_name("torch.Tensor | None"));

  bool load(handle tensor, bool) {
    if (!tensor.is_none()) value = rows_of(tensor);
    return true;
  }
};

PYBIND11_MODULE(_cpu, module) {
  py::enum_<Activation>(module, "Activation")
      .value("silu", Activation::silu)
      .value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh);
  py::class_<AttentionProblem>(module, "AttentionProblem")
      .def(py::init<std::vector<QueryRun>, Index, Index, float, std::optional<Index>>());

  py::class_<Kernels> kernels(module, "Kernels");
  bind(kernels, "rms_norm_forward", &Kernels::rms_norm_forward);
  bind(kernels, "rms_norm_backward", &Kernels::rms_norm_backward);
  bind(kernels, "gated_forward", &Kernels::gated_forward);
  bind(kernels, "gated_backward", &Kernels::gated_backward);
  bind(kernels, "rope", &Kernels::rope);
  bind(kernels, "lora_project", &Kernels::lora_project);
  bind(kernels, "lora_expand", &Kernels::lora_expand);
  bind(kernels, "lora_correlate", &Kernels::lora_correlate);
  bind(kernels, "fold_tile", &Kernels::fold_tile);
  bind(kernels, "differentiate_tile", &Kernels::differentiate_tile);
  bind(kernels, "accumulate", &Kernels::accumulate);
  bind(kernels, "attention_forward", &Kernels::attention_forward);
  bind(kernels, "attention_backward", &Kernels::attention_backward);
  bind(kernels, "convolve", &Kernels::convolve);
  bind(kernels, "correlate_taps", &Kernels::correlate_taps);
  bind(kernels, "delta_forward", &Kernels::delta_forward);
  bind(kernels, "delta_backward", &Kernels::delta_backward);
  bind(kernels, "gated_norm_forward", &Kernels::gated_norm_forward);
  bind(kernels, "gated_norm_backward", &Kernels::gated_norm_backward);
  module.def("supported_kernels", &supported_kernels, "The kernels that this CPU can run, by name, best first.");
}
