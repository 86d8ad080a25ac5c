#include "registry/options.h"

#include <charconv>
#include <set>

#include "core/glob.h"
#include "cpu/isa.h"
#include "platform/machine.h"
#include "registry/suggest.h"

namespace catlass {
namespace {

const std::string kOpRule = "kernel.op.";
const std::string kNodeRule = "kernel.node.";
const std::string kWeightsOpRule = "weights.op.";
const std::string kWeightsNodeRule = "weights.node.";
const std::vector<std::string> kPrecisions(std::begin(kPrecisionNames), std::end(kPrecisionNames));

void check_choice(const std::string& key, const std::string& value, const std::vector<std::string>& valid) {
  if (std::find(valid.begin(), valid.end(), value) != valid.end()) return;
  fail("option ", key, " is '", value, "'; ", suggest(value, valid));
}

int parse_threads(const std::string& value) {
  int threads = 0;
  const auto [end, error] = std::from_chars(value.data(), value.data() + value.size(), threads);
  if (error != std::errc() || end != value.data() + value.size() || threads < 1 || threads > kMaxThreads) {
    fail("option threads is '", value, "', but must be a whole number from 1 to ", kMaxThreads);
  }
  return threads;
}

[[noreturn]] void fail_unknown(const std::string& key) {
  std::vector<std::string> keys;
  for (const OptionHelp& option : Options::help()) keys.push_back(option.key);
  // A mistyped rule is judged by its first two words.
  const size_t second_dot = key.find('.', key.find('.') + 1);
  std::vector<std::string> rules;
  if (second_dot != std::string::npos) {
    for (const std::string& rule : {kOpRule, kNodeRule, kWeightsOpRule, kWeightsNodeRule})
      rules.push_back(rule + key.substr(second_dot + 1));
  }
  fail("unknown option '", key, "'; ", suggest(key, keys, rules));
}

// The op type that follows the `prefix` of a rule's key.
std::string ruled_op(const std::string& key, const std::string& prefix, const KernelsByOp& kernels) {
  const std::string op_type = key.substr(prefix.size());
  if (kernels.contains(op_type)) return op_type;
  std::vector<std::string> op_types;
  for (const auto& entry : kernels) op_types.push_back(entry.first);
  fail("option ", key, " names an op that has no kernels here; ", suggest(op_type, op_types));
}

void check_node_rule(const std::string& key, const std::string& value, const KernelsByOp& kernels) {
  std::set<std::string> names;
  for (const auto& entry : kernels) names.insert(entry.second.begin(), entry.second.end());
  check_choice(key, value, {names.begin(), names.end()});
}

// An export's CachedAttention is PagedAttention in its paged graph, and one rule should serve both graphs.
void share_attention_rule(OptionMap& op_rules, const KernelsByOp& kernels) {
  const auto rule = op_rules.find("CachedAttention");
  if (rule != op_rules.end() && std::ranges::count(kernels.at("PagedAttention"), rule->second))
    op_rules.emplace("PagedAttention", rule->second);
}

// The rule whose glob is the name itself, or else the matching one with the most letters. Null if none
// matches.
const OptionMap::value_type* narrowest_rule(const OptionMap& rules, const std::string& node_name) {
  const OptionMap::value_type* narrowest = nullptr;
  ptrdiff_t most_letters = -1;
  for (const auto& rule : rules) {
    const std::string& glob = rule.first;
    if (glob == node_name) return &rule;
    const ptrdiff_t letters = std::ssize(glob) - std::count(glob.begin(), glob.end(), '*');
    if (letters <= most_letters || !glob_matches(glob, node_name)) continue;
    most_letters = letters;
    narrowest = &rule;
  }
  return narrowest;
}

PrecisionRule precision_rule(const std::string& key, const std::string& value) {
  check_choice(key, value, kPrecisions);
  return {key, static_cast<Precision>(std::ranges::find(kPrecisions, value) - kPrecisions.begin())};
}

}  // namespace

std::vector<OptionHelp> Options::help() {
  return {
      {"backend", "", "where kernels run"},
      {"isa", concat("auto, ", join(cpu::available_isas())), "the instruction set; auto takes the last"},
      {"compute", "auto, fp32, int8", "how activations meet quantized weights; auto follows each node"},
      {"weights", join(kPrecisions), "what constant float weights are rounded to as the session opens"},
      {kWeightsOpRule + "<OpType>", "as for weights", "the precision of every node of that type"},
      {kWeightsNodeRule + "<name glob>", "as for weights",
       "the precision of the nodes whose names match; beats an op rule"},
      {kOpRule + "<OpType>", "a kernel, or cpu_ep", "the kernel for every node of that type"},
      {kNodeRule + "<name glob>", "a kernel, or cpu_ep",
       "the kernel for the nodes whose names match; beats an op rule"},
      {"tuning_file", "a path", "kernels or precisions chosen by `catlass-ep tune`; rules beat it"},
      {"kernel_library", "a path", "a shared library of your own kernels, which rules can then choose"},
      {"pool", "onnxruntime, own", "whose threads run the kernels; own needs onnxruntime's not to spin"},
      {"fuse", "0, 1", "0 runs every node by itself, which saving an optimized model needs"},
      {"strict", "0, 1", "1 fails if a matmul or attention node is left to another provider"},
      {"threads", concat("1 to ", kMaxThreads), "the size of onnxruntime's pool, which a plugin cannot see"},
  };
}

Rule Options::rule_for(const std::string& op_type, const std::string& node_name) const {
  if (const auto* rule = narrowest_rule(node_rules, node_name))
    return {kNodeRule + rule->first, rule->second};
  return op_rules.contains(op_type) ? Rule{kOpRule + op_type, op_rules.at(op_type)} : Rule{};
}

PrecisionRule Options::precision_for(const std::string& op_type, const std::string& node_name) const {
  if (const auto* rule = narrowest_rule(weights_node_rules, node_name))
    return precision_rule(kWeightsNodeRule + rule->first, rule->second);
  if (weights_op_rules.contains(op_type))
    return precision_rule(kWeightsOpRule + op_type, weights_op_rules.at(op_type));
  if (tuned_weights.contains(node_name)) return precision_rule("tuning_file", tuned_weights.at(node_name));
  return weights.empty() ? PrecisionRule{} : precision_rule("weights", weights);
}

const CatlassKernel* Options::library_kernel(std::string_view op_type, std::string_view name) const {
  const auto found = std::ranges::find_if(
      library, [&](const CatlassKernel& kernel) { return op_type == kernel.op_type && name == kernel.name; });
  return found == library.end() ? nullptr : &*found;
}

Options Options::parse(const OptionMap& given, const KernelsByOp& kernels) {
  Options options;
  options.isa = cpu::resolve_isa("auto");
  options.threads = default_threads(os::read_resources(""));
  for (const auto& [key, value] : given) {
    if (key == "backend") {
      options.backend = value;
    } else if (key == "isa") {
      options.isa = cpu::resolve_isa(value);
    } else if (key == "compute") {
      check_choice(key, value, {"auto", "fp32", "int8"});
      if (value != "auto") options.compute = value == "int8" ? Compute::kInt8 : Compute::kFp32;
    } else if (key == "threads") {
      options.threads = parse_threads(value);
    } else if (key == "pool") {
      check_choice(key, value, {"onnxruntime", "own"});
      options.own_pool = value == "own";
    } else if (key == "strict" || key == "_check") {
      check_choice(key, value, {"0", "1"});
      (key == "strict" ? options.strict : options.check) = value == "1";
    } else if (key == "_may_decline") {
      continue;  // private: lets Python open a model of which a rule's kernel takes no node
    } else if (key == "_slow_threads") {
      options.slow_threads = parse_threads(value);
    } else if (key == "_weigh") {
      options.weighs = value == "1";
    } else if (key == "_fp16_attention") {
      options.fp16_attention = value == "1";
    } else if (key == "fuse") {
      check_choice(key, value, {"0", "1"});
      options.fuses &= value == "1";
    } else if (key == kSavesContext) {
      // onnxruntime would want a node to save for each fused group.
      options.fuses &= value != "1";
    } else if (key == kDequantizedLevel) {
      options.dequantized_int8 = value == "4";
    } else if (key == "tuning_file" || key == "kernel_library") {
      continue;  // parse_options reads these files
    } else if (key.starts_with(kOpRule)) {
      const std::string op_type = ruled_op(key, kOpRule, kernels);
      check_choice(key, value, kernels.at(op_type));
      options.op_rules[op_type] = value;
    } else if (key.starts_with(kNodeRule)) {
      check_node_rule(key, value, kernels);
      options.node_rules[key.substr(kNodeRule.size())] = value;
    } else if (key == "weights") {
      check_choice(key, value, kPrecisions);
      options.weights = value;
    } else if (key.starts_with(kWeightsOpRule)) {
      check_choice(key, value, kPrecisions);
      options.weights_op_rules[ruled_op(key, kWeightsOpRule, kernels)] = value;
    } else if (key.starts_with(kWeightsNodeRule)) {
      check_choice(key, value, kPrecisions);
      options.weights_node_rules[key.substr(kWeightsNodeRule.size())] = value;
    } else {
      fail_unknown(key);
    }
  }
  share_attention_rule(options.op_rules, kernels);
  return options;
}

}  // namespace catlass
