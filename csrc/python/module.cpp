// catlass_ep._native: the plugin library's private API, for Python.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "python/private_api.h"

namespace py = pybind11;

namespace {

template <class Request>
std::string ask(Request request) {
  std::string text;
  const CatlassReply reply = {[](void* state, const char* data, size_t size) {
                                static_cast<std::string*>(state)->assign(data, size);
                              },
                              &text};
  if (request(reply) != 0) throw py::value_error(text);
  return text;
}

void check_options(const std::map<std::string, std::string>& options) {
  std::vector<const char*> keys, values;
  for (const auto& [key, value] : options) {
    keys.push_back(key.c_str());
    values.push_back(value.c_str());
  }
  ask([&](CatlassReply reply) {
    return catlass_check_options(keys.data(), values.data(), keys.size(), reply);
  });
}

std::string measure_limits(const std::string& isa, int threads) {
  return ask([&](CatlassReply reply) { return catlass_measure_limits(isa.c_str(), threads, reply); });
}

class Record {
 public:
  Record() : handle_(catlass_record_create(), catlass_record_release) {
    if (!handle_) throw std::bad_alloc();
  }

  void enter() const { catlass_record_select(handle_.get()); }
  void exit(const py::args&) const { catlass_record_select(nullptr); }
  std::string read() const {
    return ask([&](CatlassReply reply) { return catlass_record_read(handle_.get(), reply); });
  }

 private:
  std::unique_ptr<CatlassRecord, void (*)(CatlassRecord*)> handle_;
};

}  // namespace

PYBIND11_MODULE(_native, module) {
  module.def("describe", [] { return ask(catlass_describe); });
  module.def("check_options", check_options);
  module.def("measure_limits", measure_limits, py::call_guard<py::gil_scoped_release>());
  py::class_<Record>(module, "Record")
      .def(py::init())
      .def("__enter__", &Record::enter)
      .def("__exit__", &Record::exit)
      .def("read", &Record::read);
}
