// catlass_ep._native: the plugin library's private API, for Python.
#include <cstring>

#include "core/dtype.h"
#include "python/guessing_bindings.h"
#include "python/lora_bindings.h"
#include "python/quantizing_bindings.h"
#include "python/sampling_bindings.h"

using namespace catlass::python;

namespace {

// Each as (type, shape, address). The address is 0 if there is no data: an empty tensor gets a dummy one.
py::list raw_tensors(std::span<const CatlassArray> arrays, bool is_running) {
  static const char dummy = 0;
  py::list tensors;
  for (const CatlassArray& array : arrays) {
    const bool is_empty = array.type && array.count == 0 && (is_running || array.is_constant);
    const std::vector shape(array.sizes, array.sizes + std::max(array.rank, 0));
    tensors.append(
        py::make_tuple(array.type, shape, reinterpret_cast<uintptr_t>(is_empty ? &dummy : array.data)));
  }
  return tensors;
}

// Calls body(function) with the interpreter's lock. Returns null, or the message of what it raised.
template <class Body>
const char* in_python(const void* function, Body body) {
  thread_local std::string message;
  const py::gil_scoped_acquire lock;
  try {
    body(py::handle(static_cast<PyObject*>(const_cast<void*>(function))));
    return nullptr;
  } catch (const py::error_already_set& raised) {
    // Our own errors say all there is to say.
    const bool is_ours = raised.type().attr("__name__").cast<std::string>() == "InputError";
    message = is_ours ? py::str(raised.value()).cast<std::string>() : raised.what();
  } catch (const std::exception& raised) {
    message = raised.what();
  }
  return message.c_str();
}

const char* run_python_kernel(const void* state, const CatlassRun* run) {
  const auto allocate = [run](size_t index, const std::vector<int64_t>& sizes) {
    void* data = run->output(run, index, sizes.data(), static_cast<int32_t>(sizes.size()));
    if (!data) throw py::value_error("an output was refused");
    return reinterpret_cast<uintptr_t>(data);
  };
  return in_python(state, [&](py::handle function) {
    function(raw_tensors({run->inputs, run->input_count}, true), py::cpp_function(allocate));
  });
}

const char* build_python_kernel(void* state, const char* op_type, const char* attributes,
                                const CatlassNode* node, catlass::BuiltKernel* kernel) {
  return in_python(state, [&](py::handle function) {
    const py::list inputs = raw_tensors({node->inputs, node->input_count}, false);
    const std::vector output_types(node->output_types, node->output_types + node->output_count);
    const py::object built = function(node->domain, op_type, attributes, inputs, output_types);
    if (built.is_none()) return;
    auto [run, device, compute, dropped] =
        built.cast<std::tuple<py::function, std::string, std::string, uint64_t>>();
    device.copy(kernel->device, sizeof kernel->device - 1);
    compute.copy(kernel->compute, sizeof kernel->compute - 1);
    kernel->dropped = dropped;
    kernel->state = run.release().ptr();
  });
}

void release_python_object(void* object) {
  if (!Py_IsInitialized()) return;
  const py::gil_scoped_acquire lock;
  py::handle(static_cast<PyObject*>(object)).dec_ref();
}

// `build` is never released, since a session may call it until the process ends.
catlass::KernelBuilder builder_of(py::function build) {
  return {build.release().ptr(), build_python_kernel, run_python_kernel, release_python_object};
}

void register_backend(const std::string& name, py::function build) {
  ask(catlass_register_backend, name, builder_of(build));
}

void register_kernel(const std::string& op_type, const std::string& name, py::function build) {
  ask(catlass_register_kernel, op_type, name, builder_of(build));
}

// Each input is ONNX's type number and a contiguous array, which is read in place. Each attribute is given in
// all three forms. allocate(index, shape) returns an array for an output, and must keep it alive.
void run_op(const CatlassOptions& options, const std::string& op_type,
            const std::vector<std::optional<std::pair<int, py::array>>>& arrays,
            const std::vector<CatlassAttribute>& attributes, const std::vector<int>& output_types,
            py::function allocate) {
  std::vector<CatlassTensor> inputs;
  for (const auto& given : arrays)
    inputs.push_back(given ? tensor_of(given->first, given->second) : CatlassTensor{});
  const auto make_output = [&](size_t index, std::span<const int64_t> sizes) -> void* {
    const py::gil_scoped_acquire lock;
    try {
      return allocate(index, std::vector(sizes.begin(), sizes.end())).cast<py::array>().mutable_data();
    } catch (const std::exception&) {
      return nullptr;
    }
  };
  const py::gil_scoped_release unlocked;
  ask(catlass_run_op, options, CatlassOpCall{op_type, inputs, attributes, output_types, make_output});
}

struct Record {
  Record() { ask(catlass_record_create, handle); }

  void enter() const { catlass_record_select(handle); }
  void exit(const py::args&) const { catlass_record_select(nullptr); }
  std::string read() const { return ask(catlass_record_read, handle); }

  CatlassRecord handle;
};

// The memory of a plan's input that Python gives as a list of whole numbers, or as a list of such rows.
class ListedInput {
 public:
  CatlassTensor read(int dtype, const py::list& list) {
    const bool has_rows = !list.empty() && py::isinstance<py::list>(list[0]);
    sizes_ = {static_cast<int64_t>(list.size()), has_rows ? static_cast<int64_t>(py::len(list[0])) : 1};
    // An empty tensor needs an address too.
    numbers_.resize(std::max<int64_t>(sizes_[0] * sizes_[1], 1));
    switch (static_cast<catlass::DType>(dtype)) {
      case catlass::DType::kInt32:
        write<int32_t>(list, has_rows);
        break;
      case catlass::DType::kInt64:
        write<int64_t>(list, has_rows);
        break;
      default:
        throw py::value_error("only an input of integers can be a list");
    }
    return {dtype, std::span(sizes_.data(), has_rows ? 2 : 1), numbers_.data()};
  }

 private:
  template <class Number>
  void write(const py::list& list, bool has_rows) {
    char* next = reinterpret_cast<char*>(numbers_.data());
    const auto append = [&](const py::list& row) {
      for (const py::handle item : row) {
        const Number number = item.cast<Number>();
        std::memcpy(next, &number, sizeof number);
        next += sizeof number;
      }
    };
    if (!has_rows) return append(list);
    for (const py::handle row : list) {
      if (!py::isinstance<py::list>(row) || static_cast<int64_t>(py::len(row)) != sizes_[1])
        throw py::value_error("an input's rows differ in length");
      append(py::reinterpret_borrow<py::list>(row));
    }
  }

  std::array<int64_t, 2> sizes_;
  std::vector<int64_t> numbers_;
};

class StepPlan {
 public:
  StepPlan(const Record& record, const std::vector<std::string>& inputs,
           const std::vector<std::string>& outputs) {
    ask(catlass_plan_create, record.handle, inputs, outputs, handle_);
  }

  // The caller keeps the memory alive while it is bound.
  void bind(bool is_output, size_t index, int dtype, const std::vector<int64_t>& sizes,
            uintptr_t address) const {
    ask(catlass_plan_bind, handle_, is_output, index,
        CatlassTensor{dtype, sizes, reinterpret_cast<void*>(address)});
  }

  // Feeds the plan's first inputs, each with a list or a contiguous array. `dtypes` has ONNX's numbers.
  void run(const py::list& feeds, const std::vector<int>& dtypes) {
    listed_.resize(feeds.size());
    for (size_t index = 0; index < feeds.size(); ++index) {
      const py::object feed = feeds[index];
      const int dtype = dtypes.at(index);
      const CatlassTensor tensor =
          py::isinstance<py::list>(feed) ? listed_[index].read(dtype, feed) : tensor_of(dtype, feed);
      ask(catlass_plan_bind, handle_, /*is_output=*/false, index, tensor);
    }
    const py::gil_scoped_release unlocked;
    ask(catlass_plan_run, handle_);
  }

  std::string counts() const { return ask(catlass_plan_counts, handle_); }

 private:
  CatlassPlan handle_;
  std::vector<ListedInput> listed_;
};

// Each array is [pages, heads, slots, size] and contiguous. Each move is the source's page and slot, and then
// the target's. They take place in order.
void move_slots(const std::vector<py::array>& arrays, const std::vector<std::array<size_t, 4>>& moves) {
  for (py::array array : arrays) {
    if (array.ndim() != 4 || !(array.flags() & py::array::c_style))
      throw py::value_error("a cache must be contiguous, and have four axes");
    const auto first_head = [&](size_t page, size_t slot) {
      return static_cast<char*>(array.mutable_data(page, 0, slot));
    };
    const py::ssize_t head_bytes = array.strides(1);
    const py::ssize_t slot_bytes = array.shape(3) * array.itemsize();
    for (const auto& [source_page, source_slot, target_page, target_slot] : moves) {
      const char* source = first_head(source_page, source_slot);
      char* target = first_head(target_page, target_slot);
      for (py::ssize_t head = 0; head < array.shape(1); ++head)
        std::memmove(target + head * head_bytes, source + head * head_bytes, slot_bytes);
    }
  }
}

intptr_t try_lock(const std::string& path) {
  intptr_t lock;
  ask(catlass_try_lock, path, lock);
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
    ask(catlass_give_back, at(first), at(end));
  }

 private:
  uint8_t* start_;
  int64_t bytes_;
};

}  // namespace

PYBIND11_MODULE(_native, module) {
  module.def("describe", asking(catlass_describe));
  module.def("check_options", asking(catlass_check_options));
  module.def("rule_for", asking(catlass_rule_for));
  module.def("register_kernel", register_kernel);
  module.def("register_backend", register_backend);
  module.def("memory_at", [](uintptr_t address, py::ssize_t size, bool read_only) {
    return py::memoryview::from_memory(reinterpret_cast<void*>(address), size, read_only);
  });
  module.def("run_op", run_op);
  module.def("measure_limits", asking(catlass_measure_limits), py::call_guard<py::gil_scoped_release>());
  module.def("resources", asking(catlass_resources));
  module.def("enforce_sigterm", catlass_enforce_sigterm);
  module.def("own_library", [] { return py::bytes(ask(catlass_own_library)); });
  module.def("try_lock", try_lock);
  module.def("unlock", catlass_unlock);
  module.def("move_slots", move_slots);
  module.def("round_block", round_block);
  bind_sampling(module);
  bind_guessing(module);
  bind_lora(module);
  py::class_<Mapping>(module, "Mapping", py::buffer_protocol())
      .def(py::init<int64_t, int>())
      .def_buffer(&Mapping::buffer)
      .def("give_back", &Mapping::give_back);
  py::class_<Record>(module, "Record")
      .def(py::init())
      .def("__enter__", &Record::enter)
      .def("__exit__", &Record::exit)
      // A damaged graph may have names that are no UTF-8.
      .def("read",
           [](Record& record) { return py::bytes(record.read()).attr("decode")("utf-8", "replace"); });
  py::class_<StepPlan>(module, "StepPlan")
      .def(py::init<const Record&, const std::vector<std::string>&, const std::vector<std::string>&>())
      .def("bind", &StepPlan::bind)
      .def("run", &StepPlan::run)
      .def("counts", &StepPlan::counts);
}
