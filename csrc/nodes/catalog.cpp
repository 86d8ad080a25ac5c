// The list of every op type.
#include "nodes/library/library.h"
#include "nodes/own/shared.h"
#include "nodes/stock/stock.h"

namespace catlass {

OpDef quant_linear_op();
OpDef quant_embedding_op();
OpDef cached_attention_op();
OpDef dot_product_attention_op();
OpDef gated_activation_op();
OpDef head_norm_op();
OpDef paged_attention_op();
OpDef latent_append_op();
OpDef route_tokens_op();
OpDef expert_linear_op();
OpDef shared_attention_op();
OpDef encoder_attention_op();
OpDef causal_conv_op();
OpDef linear_attention_op();
OpDef gated_norm_op();

const std::vector<OpDef>& all_ops() {
  static const std::vector<OpDef> ops = [] {
    const std::vector<OpDef> common = {
        quant_linear_op(), quant_embedding_op(),       cached_attention_op(), dot_product_attention_op(),
        rms_norm_op(),     gated_activation_op(),      matmul_nbits_op(),     group_query_attention_op(),
        attention_op(),    gather_block_quantized_op()};
    const std::vector<OpDef> stock =
        float_matmul_ops() + integer_matmul_ops() + norm_ops() + mixture_ops() + recurrent_ops() +
        rotary_ops() + std::vector{multi_head_attention_op(), stock_paged_attention_op(), stock_conv_op()} +
        spelled_ops();
    const std::vector<OpDef> layers = {head_norm_op(),         paged_attention_op(), latent_append_op(),
                                       route_tokens_op(),      expert_linear_op(),   shared_attention_op(),
                                       encoder_attention_op(), causal_conv_op(),     linear_attention_op(),
                                       gated_norm_op()};
    const std::vector<OpDef> library = {matmul_op(),
                                        group_gemm_op(),
                                        quant_matmul_op(),
                                        dequant_matmul_op(),
                                        mx_matmul_op(),
                                        sparse_matmul_op(),
                                        structured_matmul_op(),
                                        complex_matmul_op(),
                                        conv_op(),
                                        dynamic_quant_op(),
                                        mx_quant_op(),
                                        swi_glu_op(),
                                        finalize_routing_op(),
                                        sequence_attention_op(),
                                        mla_op(),
                                        attention_post_op(),
                                        format_cast_op()};
    return common + stock + layers + library;
  }();
  return ops;
}

const OpDef* find_op(std::string_view domain, std::string_view type) {
  for (const OpDef& op : all_ops()) {
    if (domain == op.domain && type == op.type) return &op;
  }
  return nullptr;
}

}  // namespace catlass
