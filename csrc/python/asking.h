// How the Python module calls the private API.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "python/private_api.h"

namespace py = pybind11;

namespace catlass::python {

using Floats = py::array_t<float, py::array::c_style | py::array::forcecast>;

inline std::span<const float> span_of(const Floats& floats) {
  return {floats.data(), static_cast<size_t>(floats.size())};
}

inline std::span<const uint8_t> span_of(std::string_view bytes) {
  return {reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size()};
}

// Calls a function of the private API. Returns its text, or raises its error.
template <class Function, class... Arguments>
std::string ask(Function function, Arguments&&... arguments) {
  std::string text;
  if (function([&](std::string_view reply) { text = reply; }, arguments...)) return text;
  // A message may quote bytes of a file that are no UTF-8.
  const py::gil_scoped_acquire lock;
  throw py::value_error(py::bytes(text).attr("decode")("utf-8", "backslashreplace").cast<std::string>());
}

// For the functions whose arguments pybind11 can convert by itself.
template <class... Arguments>
auto asking(bool (*function)(CatlassReply, Arguments...)) {
  return [function](Arguments... arguments) { return ask(function, arguments...); };
}

inline CatlassTensor tensor_of(int dtype, const py::array& array) {
  if (!(array.flags() & py::array::c_style)) throw py::value_error("an input is not contiguous");
  // On macOS these are two types of one size.
  const auto* sizes = reinterpret_cast<const int64_t*>(array.shape());
  return {dtype, std::span(sizes, array.ndim()), array.data()};
}

}  // namespace catlass::python
