// What a user may set, as provider options or as session config entries.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "ops/linear.h"
#include "ops/precision.h"
#include "registry/kernel_library.h"
#include "registry/tuning.h"

namespace catlass {

using OptionMap = std::map<std::string, std::string>;

using KernelsByOp = std::map<std::string, std::vector<std::string>>;

// In a rule, leaves the node to onnxruntime's CPU provider.
constexpr const char* kCpuProvider = "cpu_ep";

// onnxruntime's own config entries, which are read along with ours.
constexpr const char* kSavesContext = "ep.context_enable";
constexpr const char* kDequantizedLevel = "session.qdq_matmulnbits_accuracy_level";

struct OptionHelp {
  std::string key;
  std::string values;
  std::string summary;
};

// Both are empty if there is no rule.
struct Rule {
  std::string key;  // of the option
  std::string kernel;
};

struct PrecisionRule {
  std::string key;  // of the option; empty if none sets the node's precision
  Precision precision = Precision::kStored;
};

struct Options {
  std::string backend = "cpu";
  std::string isa;
  std::optional<Compute> compute;  // unset: what each node asks for
  int threads = 1;
  bool own_pool = false;
  bool strict = false;
  // Whether onnxruntime itself would give int8 activations to a MatMul behind DequantizeLinear.
  bool dequantized_int8 = true;
  bool weighs = false;   // private: measure how evenly the threads would share each step's work
  int slow_threads = 0;  // private: so many of those threads have half the speed
  bool check = false;    // private: measure each kind of node against the reference kernel
  bool fuses = true;     // off, the graph can be saved
  Tuning tuning;
  bool fp16_attention = false;  // private: the reference kernel rounds queries and keys to fp16
  std::span<const CatlassKernel> library;
  OptionMap op_rules;            // kernel names by op type
  OptionMap node_rules;          // kernel names by glob of node names
  std::string weights;           // these four hold names of precisions; this one is empty if it is not set
  OptionMap weights_op_rules;    // by op type
  OptionMap weights_node_rules;  // by glob of node names
  OptionMap tuned_weights;       // by node name, from the tuning file

  // The rule that counts for a node. A node rule beats an op rule, and a narrower glob a wider one.
  Rule rule_for(const std::string& op_type, const std::string& node_name) const;

  // Rules rank as they do for kernels. Then comes the tuning file, and last the option `weights`. A node
  // without a name goes by that of its first output.
  PrecisionRule precision_for(const std::string& op_type, const std::string& node_name) const;

  // Null if the library has none such.
  const CatlassKernel* library_kernel(std::string_view op_type, std::string_view name) const;

  // Fails on the first unknown key or value, and lists the valid ones.
  static Options parse(const OptionMap& given, const KernelsByOp& kernels);
  static std::vector<OptionHelp> help();
};

}  // namespace catlass
