// The list of every op type.
#include "nodes/op_def.h"

namespace catlass {

OpDef quant_linear_op();
OpDef quant_embedding_op();
OpDef cached_attention_op();
OpDef dot_product_attention_op();
OpDef rms_norm_op();
OpDef gated_activation_op();

const std::vector<OpDef>& all_ops() {
  static const std::vector<OpDef> ops = {
      quant_linear_op(),          quant_embedding_op(), cached_attention_op(),
      dot_product_attention_op(), rms_norm_op(),        gated_activation_op(),
  };
  return ops;
}

Options parse_options(const OptionMap& given) {
  KernelsByOp kernels;
  for (const OpDef& op : all_ops()) {
    for (const KernelName& kernel : op.kernels()) kernels[op.type].emplace_back(kernel.name);
  }
  return Options::parse(given, kernels);
}

const OpDef* find_op(std::string_view domain, std::string_view type) {
  for (const OpDef& op : all_ops()) {
    if (domain == op.domain && type == op.type) return &op;
  }
  return nullptr;
}

}  // namespace catlass
