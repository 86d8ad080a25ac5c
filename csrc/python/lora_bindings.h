// The Python module's part for nodes/lora.h.
#pragma once

#include "python/asking.h"

namespace catlass::python {

struct Lora {
  // ONNX's type number, and a contiguous array.
  using Given = std::optional<std::pair<int, py::array>>;

  explicit Lora(const std::string& isa) { ask(catlass_lora_create, isa, handle); }

  // Each part is its first rank and its `up`.
  void add(const std::string& node, int64_t k, const Given& down, const Given& down_scales,
           const std::vector<std::pair<int64_t, Given>>& parts) const {
    const auto view = [](const Given& given) {
      return given ? tensor_of(given->first, given->second) : CatlassTensor{};
    };
    std::vector<CatlassLoraPart> viewed;
    for (const auto& [first_rank, up] : parts) viewed.push_back({first_rank, view(up)});
    ask(catlass_lora_add, handle, node, k, view(down), view(down_scales), viewed);
  }

  CatlassLora handle;
};

// A context manager that selects LoRAs for the steps within it.
class AdaptedRows {
 public:
  // For each sequence: its LoRA or None, its tokens and its output rows.
  explicit AdaptedRows(const std::vector<std::tuple<const Lora*, int64_t, int64_t>>& sequences) {
    for (const auto& [lora, tokens, output_rows] : sequences) {
      const CatlassLora handle = lora ? lora->handle : nullptr;
      if (spans_.empty() || spans_.back().lora != handle) spans_.push_back({handle, 0, 0});
      spans_.back().tokens += tokens;
      spans_.back().output_rows += output_rows;
    }
  }

  void enter() const { catlass_lora_select(spans_); }
  void exit(const py::args&) const { catlass_lora_select({}); }

 private:
  std::vector<LoraSpan> spans_;
};

inline void bind_lora(py::module_& module) {
  py::class_<Lora>(module, "Lora").def(py::init<const std::string&>()).def("add", &Lora::add);
  py::class_<AdaptedRows>(module, "AdaptedRows")
      .def(py::init<const std::vector<std::tuple<const Lora*, int64_t, int64_t>>&>())
      .def("__enter__", &AdaptedRows::enter)
      .def("__exit__", &AdaptedRows::exit);
}

}  // namespace catlass::python
