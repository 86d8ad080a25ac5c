// catlass_ep._native: the plugin library's private API, for Python.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <map>
#include <memory>
#include <optional>
#include <span>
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
  if (request(reply) == 0) return text;
  // A message may quote bytes of a file that are no UTF-8.
  const py::gil_scoped_acquire lock;
  throw py::value_error(py::bytes(text).attr("decode")("utf-8", "backslashreplace").cast<std::string>());
}

// On macOS these are two types of one size.
const int64_t* sizes_of(const py::array& array) { return reinterpret_cast<const int64_t*>(array.shape()); }

// Calls a function of the private API that starts with the options.
template <class Function, class... Rest>
std::string ask_about(const std::map<std::string, std::string>& options, Function function, Rest... rest) {
  std::vector<const char*> keys, values;
  for (const auto& [key, value] : options) {
    keys.push_back(key.c_str());
    values.push_back(value.c_str());
  }
  return ask(
      [&](CatlassReply reply) { return function(keys.data(), values.data(), keys.size(), rest..., reply); });
}

std::string check_options(const std::map<std::string, std::string>& options) {
  return ask_about(options, catlass_check_options);
}

std::string rule_for(const std::map<std::string, std::string>& options, const std::string& op_type,
                     const std::string& node_name) {
  return ask_about(options, catlass_rule_for, op_type.c_str(), node_name.c_str());
}

py::memoryview view_of(const CatlassTensor& tensor, bool read_only) {
  static char nothing;
  return py::memoryview::from_memory(tensor.data ? const_cast<void*>(tensor.data) : &nothing, tensor.bytes,
                                     read_only);
}

py::list inputs_of(const CatlassUserCall& call) {
  py::list inputs;
  for (const CatlassTensor& input : std::span(call.inputs, call.input_count)) {
    const bool at_hand = input.dtype && (input.data || !input.bytes);
    inputs.append(py::make_tuple(input.dtype, std::vector(input.sizes, input.sizes + input.rank),
                                 at_hand ? py::object(view_of(input, true)) : py::none()));
  }
  return inputs;
}

// Calls body(function) with the interpreter's lock, and hands on what it raises.
template <class Body>
int in_python(void* function, CatlassReply error, Body body) {
  const py::gil_scoped_acquire lock;
  std::string message;
  try {
    body(py::handle(static_cast<PyObject*>(function)));
    return 0;
  } catch (const py::error_already_set& raised) {
    // Our own errors say all there is to say.
    const bool is_ours = raised.type().attr("__name__").cast<std::string>() == "InputError";
    message = is_ours ? py::str(raised.value()).cast<std::string>() : raised.what();
  } catch (const std::exception& raised) {
    message = raised.what();
  }
  error.take(error.state, message.data(), message.size());
  return 1;
}

int run_python_kernel(void* state, const CatlassUserCall* call, CatlassReply error) {
  const auto allocate = [call](size_t index, const std::vector<int64_t>& sizes) {
    CatlassTensor output = {0, static_cast<int>(sizes.size()), sizes.data(), nullptr, 0};
    if (call->allocate(call->state, index, &output) != 0) throw py::value_error("an output was refused");
    return view_of(output, false);
  };
  return in_python(state, error, [&](py::handle function) {
    const std::vector types(call->output_types, call->output_types + call->output_count);
    function(call->attributes, inputs_of(*call), types, py::cpp_function(allocate));
  });
}

int build_python_kernel(void* state, const char* op, const CatlassUserCall* constants,
                        CatlassDeviceKernel* kernel, CatlassReply error) {
  return in_python(state, error, [&](py::handle function) {
    const py::object built = function(op, constants->attributes, inputs_of(*constants));
    if (built.is_none()) return;
    auto [run, device, compute, taken] =
        built.cast<std::tuple<py::function, std::string, std::string, uint64_t>>();
    device.copy(kernel->device, sizeof kernel->device - 1);
    compute.copy(kernel->compute, sizeof kernel->compute - 1);
    kernel->taken = taken;
    kernel->state = run.release().ptr();
  });
}

void release_python_object(void* object) {
  if (!Py_IsInitialized()) return;
  const py::gil_scoped_acquire lock;
  py::handle(static_cast<PyObject*>(object)).dec_ref();
}

void register_ascend(py::function build) {
  const CatlassBackend backend = {build_python_kernel, run_python_kernel, release_python_object,
                                  build.release().ptr()};
  ask([&](CatlassReply reply) { return catlass_register_ascend(backend, reply); });
}

void register_kernel(const std::string& op_type, const std::string& name, py::function function) {
  // Never released: a session may hold the kernel until the process ends.
  void* state = function.release().ptr();
  ask([&](CatlassReply reply) {
    return catlass_register_kernel(op_type.c_str(), name.c_str(), run_python_kernel, state, reply);
  });
}

// Each input is ONNX's type number and a contiguous array, which is read in place. Each attribute is given in
// all three forms. allocate(index, shape) returns an array for an output, and must keep it alive.
void run_op(const std::map<std::string, std::string>& options, const std::string& op_type,
            const std::vector<std::optional<std::pair<int, py::array>>>& arrays,
            const std::vector<std::tuple<std::vector<int64_t>, float, std::string>>& settings,
            const std::vector<int>& output_types, py::function allocate) {
  std::vector<CatlassTensor> inputs;
  for (const auto& given : arrays) {
    inputs.push_back({});
    if (!given) continue;
    const auto& [dtype, array] = *given;
    if (!(array.flags() & py::array::c_style)) throw py::value_error("an input is not contiguous");
    inputs.back() = {dtype, static_cast<int>(array.ndim()), sizes_of(array), array.data(),
                     static_cast<size_t>(array.nbytes())};
  }
  std::vector<CatlassAttribute> attributes;
  for (const auto& [integers, real, text] : settings)
    attributes.push_back({integers.data(), integers.size(), real, text.c_str()});
  const auto make_output = [](void* state, size_t index, const int64_t* sizes, int rank) -> void* {
    const py::gil_scoped_acquire lock;
    try {
      return (*static_cast<py::function*>(state))(index, std::vector(sizes, sizes + rank))
          .cast<py::array>()
          .mutable_data();
    } catch (const std::exception&) {
      return nullptr;
    }
  };
  const CatlassOpCall request = {op_type.c_str(),     inputs.data(),     inputs.size(),
                                 attributes.data(),   attributes.size(), output_types.data(),
                                 output_types.size(), make_output,       &allocate};
  const py::gil_scoped_release unlocked;
  ask_about(options, catlass_run_op, &request);
}

std::string measure_limits(const std::string& isa, int threads) {
  return ask([&](CatlassReply reply) { return catlass_measure_limits(isa.c_str(), threads, reply); });
}

std::string resources(const std::string& root) {
  return ask([&](CatlassReply reply) { return catlass_resources(root.c_str(), reply); });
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

  const CatlassRecord* handle() const { return handle_.get(); }

 private:
  std::unique_ptr<CatlassRecord, void (*)(CatlassRecord*)> handle_;
};

class StepPlan {
 public:
  StepPlan(const Record& record, const std::vector<std::string>& inputs,
           const std::vector<std::string>& outputs) {
    std::vector<const char*> names;
    for (const auto* list : {&inputs, &outputs}) {
      for (const std::string& name : *list) names.push_back(name.c_str());
    }
    CatlassPlan* plan = nullptr;
    refusal = ask([&](CatlassReply reply) {
      return catlass_plan_create(record.handle(), names.data(), inputs.size(), outputs.size(), &plan, reply);
    });
    handle_.reset(plan);
  }

  // The caller keeps the memory alive.
  void bind(bool is_output, size_t index, int dtype, const std::vector<int64_t>& sizes,
            uintptr_t address) const {
    bind_tensor(is_output, index,
                {dtype, static_cast<int>(sizes.size()), sizes.data(), reinterpret_cast<void*>(address), 0});
  }

  // Each feed is an input's index, ONNX's number for its type, and a contiguous array.
  void run(const std::vector<std::tuple<size_t, int, py::array>>& feeds) const {
    for (const auto& [index, dtype, array] : feeds) {
      if (!(array.flags() & py::array::c_style)) throw py::value_error("an input is not contiguous");
      bind_tensor(false, index, {dtype, static_cast<int>(array.ndim()), sizes_of(array), array.data(), 0});
    }
    const py::gil_scoped_release unlocked;
    ask([&](CatlassReply reply) { return catlass_plan_run(handle(), reply); });
  }

  // A copy.
  py::array output(size_t index, const py::dtype& dtype) const {
    CatlassTensor tensor;
    ask([&](CatlassReply reply) { return catlass_plan_output(handle(), index, &tensor, reply); });
    py::array copy(dtype, std::vector(tensor.sizes, tensor.sizes + tensor.rank));
    if (static_cast<size_t>(copy.nbytes()) != tensor.bytes)
      throw py::value_error("an output has another type");
    std::copy_n(static_cast<const char*>(tensor.data), tensor.bytes, static_cast<char*>(copy.mutable_data()));
    return copy;
  }

  std::string counts() const {
    return ask([&](CatlassReply reply) { return catlass_plan_counts(handle(), reply); });
  }

  std::string refusal;  // why the graph allows no plan

 private:
  CatlassPlan* handle() const { return handle_ ? handle_.get() : throw py::value_error(refusal); }
  void bind_tensor(bool is_output, size_t index, const CatlassTensor& tensor) const {
    ask([&](CatlassReply reply) { return catlass_plan_bind(handle(), is_output, index, &tensor, reply); });
  }

  std::unique_ptr<CatlassPlan, void (*)(CatlassPlan*)> handle_ = {nullptr, catlass_plan_release};
};

intptr_t try_lock(const std::string& path) {
  intptr_t lock;
  ask([&](CatlassReply reply) { return catlass_try_lock(path.c_str(), &lock, reply); });
  return lock;
}

class Mapping {
 public:
  Mapping(int64_t bytes, int page_size) : start_(catlass_map_memory(bytes, page_size)), bytes_(bytes) {
    if (!start_) throw std::bad_alloc();
  }
  Mapping(const Mapping&) = delete;
  ~Mapping() { catlass_unmap_memory(start_, bytes_); }

  py::buffer_info buffer() const { return {start_, bytes_}; }
  void give_back(int64_t first, int64_t end) const {
    const auto at = [&](int64_t place) { return start_ + std::clamp<int64_t>(place, 0, bytes_); };
    ask([&](CatlassReply reply) { return catlass_give_back(at(first), at(end), reply); });
  }

 private:
  uint8_t* start_;
  int64_t bytes_;
};

}  // namespace

PYBIND11_MODULE(_native, module) {
  module.def("describe", [] { return ask(catlass_describe); });
  module.def(
      "describe_gpu", [] { return ask(catlass_describe_gpu); }, py::call_guard<py::gil_scoped_release>());
  module.def("has_cuda_library", catlass_has_cuda_library);
  module.def("check_options", check_options);
  module.def("rule_for", rule_for);
  module.def("register_kernel", register_kernel);
  module.def("register_ascend", register_ascend);
  module.def("run_op", run_op);
  module.def("measure_limits", measure_limits, py::call_guard<py::gil_scoped_release>());
  module.def("resources", resources);
  module.def("enforce_sigterm", catlass_enforce_sigterm);
  module.def("own_library", [] { return py::bytes(ask(catlass_own_library)); });
  module.def("try_lock", try_lock);
  module.def("unlock", catlass_unlock);
  py::class_<Mapping>(module, "Mapping", py::buffer_protocol())
      .def(py::init<int64_t, int>())
      .def_buffer(&Mapping::buffer)
      .def("give_back", &Mapping::give_back);
  py::class_<Record>(module, "Record")
      .def(py::init())
      .def("__enter__", &Record::enter)
      .def("__exit__", &Record::exit)
      .def("read", &Record::read);
  py::class_<StepPlan>(module, "StepPlan")
      .def(py::init<const Record&, const std::vector<std::string>&, const std::vector<std::string>&>())
      .def("bind", &StepPlan::bind)
      .def("run", &StepPlan::run)
      .def("output", &StepPlan::output)
      .def("counts", &StepPlan::counts)
      .def_readonly("refusal", &StepPlan::refusal);
}
