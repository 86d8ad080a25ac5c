// Built into the plugin library, so that Python and onnxruntime see one registry.
#include "python/private_api.h"

#include <cstring>

#include "backends/backend.h"
#include "core/json.h"
#include "cpu/isa.h"
#include "cpu/limits.h"
#include "nodes/step_plan.h"
#include "platform/machine.h"
#include "python/direct_call.h"
#include "registry/record.h"

using namespace catlass;

struct CatlassRecord {
  std::shared_ptr<SessionRecord> session = std::make_shared<SessionRecord>();
};

struct CatlassPlan : StepPlan {
  using StepPlan::StepPlan;
};

namespace {

template <class Body>
int answer(CatlassReply reply, Body body) {
  try {
    const std::string text = body();
    reply.take(reply.state, text.data(), text.size());
    return 0;
  } catch (const std::exception& error) {
    const char* message = dynamic_cast<const std::bad_alloc*>(&error) ? "out of memory" : error.what();
    reply.take(reply.state, message, std::strlen(message));
    return 1;
  }
}

OptionMap to_map(const char* const* keys, const char* const* values, size_t count) {
  OptionMap given;
  for (size_t i = 0; i < count; ++i) given.emplace(keys[i], values[i]);
  if (given.contains("kernel_library")) vouch_for_kernel_library(given.at("kernel_library"));
  return given;
}

CatlassTensor exposed(const Tensor& tensor) {
  const size_t bytes = ceil_div(checked_product(tensor.shape.count(), bits_of(tensor.dtype)), 8);
  return {static_cast<int>(tensor.dtype), tensor.shape.rank(), tensor.shape.begin(), tensor.data, bytes};
}

}  // namespace

int catlass_describe(CatlassReply reply) {
  const auto option_json = [](const OptionHelp& option) {
    return json::object({{"key", json::quote(option.key)},
                         {"values", json::quote(option.values)},
                         {"summary", json::quote(option.summary)}});
  };
  std::vector<const Backend*> python_backends;
  std::ranges::copy_if(all_backends(), std::back_inserter(python_backends), &Backend::is_python);
  const auto name_json = [](const Backend* backend) { return json::quote(backend->name); };
  const auto format_json = [](const WeightFormat& format) {
    std::vector<AttributeValue> levels;
    for (int code = 0; format.level && code < 1 << format.bits; ++code)
      levels.emplace_back(format.level(code));
    return json::object({{"name", json::quote(format.name)},
                         {"code_type", json::quote(concat(format.code_type))},
                         {"bits", concat(format.bits)},
                         {"has_e8m0_scales", json::boolean(format.has_e8m0_scales)},
                         {"is_rotated", json::boolean(format.is_rotated)},
                         {"levels", json::array(levels, value_json)}});
  };
  return answer(reply, [&] {
    return json::object({{"formats", json::array(weight_formats(), format_json)},
                         {"version", json::quote(CATLASS_VERSION)},
                         {"isas", json::array(cpu::available_isas(), json::quote)},
                         {"cpu", json::quote(os::cpu_name())},
                         {"options", json::array(options_help(), option_json)},
                         {"python_backends", json::array(python_backends, name_json)},
                         {"ops", json::array(all_ops(), [](const OpDef& op) { return op.to_json(); })}});
  });
}

int catlass_describe_gpu(CatlassReply reply) {
  const auto op_json = [](const Offer& found) {
    return json::object({{"type", json::quote(found.op->type)}, {"kernels", kernels_json(found.kernels)}});
  };
  return answer(reply, [&] {
    const DeviceState state = cuda_backend().provider->device().state();
    return json::object({{"name", json::quote(state.name)},
                         {"free_bytes", concat(state.free_bytes)},
                         {"held_bytes", concat(state.held_bytes)},
                         {"launched_kernels", concat(state.launched_kernels)},
                         {"replayed_kernels", concat(state.replayed_kernels)},
                         {"replayed_graphs", concat(state.replayed_graphs)},
                         {"ops", json::array(cuda_backend().offers, op_json)}});
  });
}

bool catlass_has_cuda_library() { return cuda_backend().provider->is_built(); }

int catlass_check_options(const char* const* keys, const char* const* values, size_t count,
                          CatlassReply reply) {
  return answer(reply, [&] {
    const Options options = parse_options(to_map(keys, values, count));
    const auto kernel_json = [](const CatlassKernel& kernel) {
      return json::array(std::array{kernel.op_type, kernel.name}, json::quote);
    };
    const auto signature_json = [](const auto& entry) { return json::quote(entry.first); };
    return json::object({{"library", json::array(options.library, kernel_json)},
                         {"tuned", json::array(options.tuning, signature_json)}});
  });
}

int catlass_rule_for(const char* const* keys, const char* const* values, size_t count, const char* op_type,
                     const char* node_name, CatlassReply reply) {
  return answer(
      reply, [&] { return parse_options(to_map(keys, values, count)).rule_for(op_type, node_name).kernel; });
}

int catlass_register_kernel(const char* op_type, const char* name, KernelBuilder builder,
                            CatlassReply reply) {
  return answer(reply, [&] {
    register_user_kernel(op_type, name, builder);
    return std::string();
  });
}

int catlass_register_backend(const char* name, KernelBuilder builder, CatlassReply reply) {
  return answer(reply, [&] {
    backend_named(name).connect(builder);
    return std::string();
  });
}

int catlass_run_op(const char* const* keys, const char* const* values, size_t count,
                   const CatlassOpCall* request, CatlassReply reply) {
  return answer(reply, [&] {
    run_directly(*request, parse_options(to_map(keys, values, count)));
    return std::string();
  });
}

int catlass_resources(const char* root, CatlassReply reply) {
  return answer(reply, [&] {
    const os::Resources resources = os::read_resources(root);
    return json::object(
        {{"threads", concat(default_threads(resources))}, {"memory", concat(resources.memory_bytes)}});
  });
}

int catlass_own_library(CatlassReply reply) {
  return answer(reply, [] { return os::text_of(os::own_library()); });
}

void catlass_enforce_sigterm(unsigned seconds) { os::enforce_sigterm(seconds); }

uint8_t* catlass_map_memory(int64_t bytes, int page_size) {
  return os::map_memory(bytes, static_cast<os::PageSize>(page_size));
}

void catlass_unmap_memory(uint8_t* start, int64_t bytes) { os::unmap_memory(start, bytes); }

int catlass_give_back(uint8_t* first, uint8_t* end, CatlassReply reply) {
  return answer(reply, [&] {
    const uintptr_t within_page = os::page_bytes() - 1;
    const int64_t skipped = -reinterpret_cast<uintptr_t>(first) & within_page;
    const int64_t bytes = end - first - skipped - (reinterpret_cast<uintptr_t>(end) & within_page);
    if (bytes > 0) os::give_back_pages(first + skipped, bytes);
    return std::string();
  });
}

int catlass_try_lock(const char* path, intptr_t* lock, CatlassReply reply) {
  return answer(reply, [&] { return *lock = os::try_lock(os::path_of(path)), std::string(); });
}

void catlass_unlock(intptr_t lock) { os::unlock(lock); }

int catlass_measure_limits(const char* isa, int threads, CatlassReply reply) {
  return answer(reply, [&] {
    const Options options = parse_options({{"isa", isa}, {"threads", std::to_string(threads)}});
    const cpu::Limits limits = cpu::measure_limits(cpu::tiles_for(options.isa), options.threads);
    return json::object({{"read_gb_per_s", concat(limits.read_gb_per_s)},
                         {"int8_gop_per_s", concat(limits.int8_gop_per_s)},
                         {"fp32_gflop_per_s", concat(limits.fp32_gflop_per_s)}});
  });
}

CatlassRecord* catlass_record_create() {
  try {
    return new CatlassRecord;
  } catch (const std::bad_alloc&) {
    return nullptr;
  }
}

void catlass_record_release(CatlassRecord* record) { delete record; }

void catlass_record_select(CatlassRecord* record) {
  SessionRecord::set_current(record ? record->session : nullptr);
}

int catlass_record_read(const CatlassRecord* record, CatlassReply reply) {
  return answer(reply, [&] { return record->session->to_json(); });
}

int catlass_plan_create(const CatlassRecord* record, const char* const* names, size_t inputs, size_t outputs,
                        CatlassPlan** plan, CatlassReply reply) {
  return answer(reply, [&] {
    const std::vector<std::string> all(names, names + inputs + outputs);
    *plan = new CatlassPlan(record->session, std::span(all).first(inputs), std::span(all).last(outputs));
    return std::string();
  });
}

void catlass_plan_release(CatlassPlan* plan) { delete plan; }

int catlass_plan_bind(CatlassPlan* plan, bool is_output, size_t index, const CatlassTensor* given,
                      CatlassReply reply) {
  return answer(reply, [&] {
    const Tensor tensor = {static_cast<DType>(given->dtype), Shape(std::span(given->sizes, given->rank)),
                           given->data};
    is_output ? plan->bind_output(index, tensor) : plan->bind_input(index, tensor);
    return std::string();
  });
}

int catlass_plan_run(CatlassPlan* plan, CatlassReply reply) {
  return answer(reply, [&] {
    plan->run();
    return std::string();
  });
}

int catlass_plan_output(const CatlassPlan* plan, size_t index, CatlassTensor* tensor, CatlassReply reply) {
  return answer(reply, [&] {
    *tensor = exposed(plan->output(index));
    return std::string();
  });
}

int catlass_plan_counts(const CatlassPlan* plan, CatlassReply reply) {
  return answer(reply, [&] {
    const StepCounts& counts = plan->counts;
    return json::object({{"runs", concat(counts.runs)},
                         {"nanoseconds", concat(counts.nanoseconds)},
                         {"barriers", concat(counts.barriers)},
                         {"parallel_nanoseconds", concat(counts.parallel_nanoseconds)}});
  });
}
