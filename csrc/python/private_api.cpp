// Built into the plugin library, so that Python and onnxruntime see one registry.
#include "python/private_api.h"

#include "backends/backend.h"
#include "core/json.h"
#include "cpu/isa.h"
#include "cpu/limits.h"
#include "guessing/guesser.h"
#include "nodes/lora.h"
#include "nodes/step_plan.h"
#include "platform/machine.h"
#include "python/direct_call.h"
#include "registry/record.h"

using namespace catlass;

namespace {

// Replies with the text that `body` returns, if any, or with the message of what it throws.
template <class Body>
bool answer(CatlassReply reply, Body body) try {
  if constexpr (std::is_void_v<decltype(body())>) {
    body();
    reply("");
  } else {
    reply(body());
  }
  return true;
} catch (const std::exception& error) {
  reply(dynamic_cast<const std::bad_alloc*>(&error) ? "out of memory" : error.what());
  return false;
}

// Options that come from Python's caller may name a kernel library.
Options parse_trusted(const OptionMap& given) {
  if (given.contains("kernel_library")) vouch_for_kernel_library(given.at("kernel_library"));
  return parse_options(given);
}

Tensor tensor_of(const CatlassTensor& given) {
  return {static_cast<DType>(given.dtype), Shape(given.sizes), given.data};
}

}  // namespace

bool catlass_describe(CatlassReply reply) {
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

bool catlass_check_options(CatlassReply reply, const CatlassOptions& given) {
  return answer(reply, [&] {
    const Options options = parse_trusted(given);
    const auto kernel_json = [](const CatlassKernel& kernel) {
      return json::array(std::array{kernel.op_type, kernel.name}, json::quote);
    };
    const auto key_json = [](const auto& entry) { return json::quote(entry.first); };
    return json::object({{"library", json::array(options.library, kernel_json)},
                         {"tuned", json::array(options.tuning, key_json)},
                         {"tuned_nodes", json::array(options.tuned_weights, key_json)}});
  });
}

bool catlass_rule_for(CatlassReply reply, const CatlassOptions& options, const std::string& op_type,
                      const std::string& node_name) {
  return answer(reply, [&] { return parse_trusted(options).rule_for(op_type, node_name).kernel; });
}

bool catlass_register_kernel(CatlassReply reply, const std::string& op_type, const std::string& name,
                             KernelBuilder builder) {
  return answer(reply, [&] { register_user_kernel(op_type, name, builder); });
}

bool catlass_register_backend(CatlassReply reply, const std::string& name, KernelBuilder builder) {
  return answer(reply, [&] { backend_named(name).connect(builder); });
}

bool catlass_run_op(CatlassReply reply, const CatlassOptions& options, const CatlassOpCall& request) {
  return answer(reply, [&] { run_directly(request, parse_trusted(options)); });
}

bool catlass_resources(CatlassReply reply, const std::string& root) {
  return answer(reply, [&] {
    const os::Resources resources = os::read_resources(root);
    return json::object(
        {{"threads", concat(default_threads(resources))}, {"memory", concat(resources.memory_bytes)}});
  });
}

bool catlass_own_library(CatlassReply reply) {
  return answer(reply, [] { return os::text_of(os::own_library()); });
}

void catlass_enforce_sigterm(unsigned seconds) { os::enforce_sigterm(seconds); }

uint8_t* catlass_map_memory(int64_t bytes, int page_size) {
  return os::map_memory(bytes, static_cast<os::PageSize>(page_size));
}

void catlass_unmap_memory(uint8_t* start, int64_t bytes) { os::unmap_memory(start, bytes); }

bool catlass_give_back(CatlassReply reply, uint8_t* first, uint8_t* end) {
  return answer(reply, [&] {
    const uintptr_t within_page = os::page_bytes() - 1;
    const int64_t skipped = -reinterpret_cast<uintptr_t>(first) & within_page;
    const int64_t bytes = end - first - skipped - (reinterpret_cast<uintptr_t>(end) & within_page);
    if (bytes > 0) os::give_back_pages(first + skipped, bytes);
  });
}

bool catlass_try_lock(CatlassReply reply, const std::string& path, intptr_t& lock) {
  return answer(reply, [&] { lock = os::try_lock(os::path_of(path)); });
}

void catlass_unlock(intptr_t lock) { os::unlock(lock); }

bool catlass_measure_limits(CatlassReply reply, const std::string& isa, int threads) {
  return answer(reply, [&] {
    const Options options = parse_options({{"isa", isa}, {"threads", std::to_string(threads)}});
    const cpu::Limits limits = cpu::measure_limits(cpu::tiles_for(options.isa), options.threads);
    return json::object({{"read_gb_per_s", concat(limits.read_gb_per_s)},
                         {"int8_gop_per_s", concat(limits.int8_gop_per_s)},
                         {"fp32_gflop_per_s", concat(limits.fp32_gflop_per_s)}});
  });
}

bool catlass_record_create(CatlassReply reply, CatlassRecord& record) {
  return answer(reply, [&] { record = std::make_shared<SessionRecord>(); });
}

void catlass_record_select(const CatlassRecord& record) { SessionRecord::set_current(record); }

bool catlass_record_read(CatlassReply reply, const CatlassRecord& record) {
  return answer(reply, [&] { return record->to_json(); });
}

bool catlass_sampler_create(CatlassReply reply, const sampling::Settings& settings,
                            std::span<const int64_t> prompt, const std::string& isa,
                            CatlassSampler& sampler) {
  return answer(reply, [&] {
    sampler = std::make_shared<sampling::Sampler>(settings, prompt, sampling::passes_for(isa));
  });
}

bool catlass_sampler_choose(CatlassReply reply, const CatlassSampler& sampler, std::span<const float> logits,
                            std::span<const uint8_t> allowed, int64_t position, int64_t count,
                            CatlassTokens receive) {
  return answer(reply, [&] {
    const sampling::Choice choice = sampler->choose(logits, allowed, position, count);
    receive(choice.largest, choice.tokens);
  });
}

bool catlass_sampler_add(CatlassReply reply, const CatlassSampler& sampler, int64_t token) {
  return answer(reply, [&] { sampler->add(token); });
}

bool catlass_log_probabilities(CatlassReply reply, std::span<const float> logits, int32_t token,
                               int64_t count, const std::string& isa, CatlassTokens receive) {
  return answer(reply, [&] {
    const sampling::Row row(logits, sampling::passes_for(isa));
    receive(row.largest(), row.log_probabilities(token, count));
  });
}

bool catlass_guesser_create(CatlassReply reply, const std::map<std::string, CatlassTensor>& tensors,
                            int64_t vocabulary, int64_t hidden_size, const CatlassOptions& options,
                            CatlassGuesser& guesser) {
  return answer(reply, [&] {
    guessing::Tables tables;
    for (const auto& [name, tensor] : tensors) tables.add(name, tensor_of(tensor));
    guesser = std::make_shared<guessing::Guesser>(tables, vocabulary, hidden_size, parse_options(options));
  });
}

bool catlass_guesser_guess(CatlassReply reply, const CatlassGuesser& guesser, CatlassHistory& history,
                           std::span<const int32_t> new_tokens, const guessing::Query& query,
                           const std::function<void(const guessing::Guess&)>& receive) {
  return answer(reply, [&] {
    if (!history) history = std::make_shared<guessing::History>();
    for (const int32_t token : new_tokens) history->push(token);
    std::ranges::for_each(guesser->guess(*history, query), receive);
  });
}

bool catlass_guesser_examples(CatlassReply reply, const CatlassGuesser& guesser,
                              std::span<const int32_t> prompt, std::span<const int32_t> answer_tokens,
                              std::span<const float> hidden_states, const guessing::Examples& examples) {
  return answer(reply, [&] { guesser->write_examples(prompt, answer_tokens, hidden_states, examples); });
}

bool catlass_lora_create(CatlassReply reply, const std::string& isa, CatlassLora& lora) {
  return answer(reply, [&] { lora = std::make_shared<Lora>(parse_options({{"isa", isa}})); });
}

bool catlass_lora_add(CatlassReply reply, const CatlassLora& lora, const std::string& node, int64_t k,
                      const CatlassTensor& down, const CatlassTensor& down_scales,
                      std::span<const CatlassLoraPart> parts) {
  return answer(reply, [&] {
    std::vector<Lora::GivenPart> given;
    for (const CatlassLoraPart& part : parts) given.push_back({part.first_rank, tensor_of(part.up)});
    lora->add(LoraKey(node), k, tensor_of(down), tensor_of(down_scales), given);
  });
}

void catlass_lora_select(std::span<const LoraSpan> spans) { select_loras(spans); }

void catlass_round_block(const quantizing::BlockRounding& block) { quantizing::round_block(block); }

bool catlass_plan_create(CatlassReply reply, const CatlassRecord& record, std::span<const std::string> inputs,
                         std::span<const std::string> outputs, CatlassPlan& plan) {
  return answer(reply, [&] { plan = std::make_shared<StepPlan>(record, inputs, outputs); });
}

bool catlass_plan_bind(CatlassReply reply, const CatlassPlan& plan, bool is_output, size_t index,
                       const CatlassTensor& given) {
  return answer(reply, [&] {
    const Tensor tensor = tensor_of(given);
    is_output ? plan->bind_output(index, tensor) : plan->bind_input(index, tensor);
  });
}

bool catlass_plan_run(CatlassReply reply, const CatlassPlan& plan) {
  return answer(reply, [&] { plan->run(); });
}

bool catlass_plan_counts(CatlassReply reply, const CatlassPlan& plan) {
  return answer(reply, [&] {
    const StepCounts& counts = plan->counts;
    return json::object({{"runs", concat(counts.runs)},
                         {"nanoseconds", concat(counts.nanoseconds)},
                         {"barriers", concat(counts.barriers)},
                         {"parallel_nanoseconds", concat(counts.parallel_nanoseconds)}});
  });
}
