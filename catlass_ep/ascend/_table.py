"""What corresponds to what: torch_npu's ops and arguments, and ours.

A script's calls are renamed from torch_npu's names to ours, and the back end's calls the other way. The back
end can therefore pass only what emulation and export implement.
"""

from dataclasses import dataclass

# These arguments change only an NPU's speed or rounding, so any value is accepted.
HINTS = ("inner_precise", "inner_k_tiles", "tuning_config")


@dataclass(frozen=True)
class Row:
    lowering: str  # the function of _inbound that computes the op
    ours: str  # the ops that it may become
    arguments: str  # the implemented ones, as theirs=ours, or as one name if the two agree

    @property
    def inward(self) -> dict[str, str]:
        return {word.partition("=")[0]: word.rpartition("=")[2] for word in self.arguments.split()}

    @property
    def outward(self) -> dict[str, str]:
        return {ours: theirs for theirs, ours in self.inward.items()} | {hint: hint for hint in HINTS}


_ATTENTION = (
    "query=q key=k value=v atten_mask=hidden num_heads num_key_value_heads=kv_heads input_layout=layout"
)
_PROMPT = "actual_seq_lengths=q_lens actual_seq_lengths_kv=kv_lens sparse_mode pre_tokens next_tokens"
_PAGES = "block_table block_size=page_size"
_EXPERTS = "x=a weight=b x_scale=a_scale weight_scale=b_scale group_list"

TABLE = {
    "npu_quant_matmul": Row(
        "quant_matmul",
        "QuantMatmul",
        "x1=a x2=b pertoken_scale=a_scale scale=b_scale offset bias output_dtype=out_dtype",
    ),
    "npu_weight_quant_batchmatmul": Row(
        "dequant_matmul",
        "DequantMatmul QuantLinear Matmul",
        """x=a weight=b antiquant_scale=scale antiquant_offset=offset antiquant_group_size=block_size bias
        quant_scale=out_scale quant_offset=out_offset""",
    ),
    "npu_convert_weight_to_int4pack": Row("pack_int4", "", "weight=b"),
    "npu_grouped_matmul": Row(
        "grouped_matmul",
        "Matmul QuantMatmul",
        """x=a weight=b bias per_token_scale=a_scale scale=b_scale antiquant_scale=scale
        antiquant_offset=offset group_list group_list_type group_type split_item act_type
        output_dtype=out_dtype""",
    ),
    "npu_grouped_matmul_swiglu_quant": Row("grouped_swiglu", "QuantMatmul SwiGlu DynamicQuant", _EXPERTS),
    "npu_grouped_matmul_swiglu_quant_v2": Row(
        "grouped_swiglu_v2", "QuantMatmul SwiGlu DynamicQuant", f"{_EXPERTS} group_list_type"
    ),
    "npu_grouped_matmul_finalize_routing": Row(
        "grouped_finalize",
        "QuantMatmul FinalizeRouting",
        """x=a w=b pertoken_scale=a_scale scale=b_scale group_list group_list_type logit row_index
        shared_input=shared shared_input_weight=shared_weight shared_input_offset=shared_offset
        output_bs=batch dtype=out_dtype""",
    ),
    "npu_transpose_batchmatmul": Row(
        "transposed_matmul",
        "Matmul",
        "input=a weight=b scale=out_scale perm_x1 perm_x2 perm_y batch_split_factor",
    ),
    "npu_fused_infer_attention_score": Row(
        "fused_attention",
        "Attention DotProductAttention Mla",
        f"{_ATTENTION} {_PROMPT} {_PAGES} scale query_rope=q_rope key_rope=k_rope",
    ),
    "npu_prompt_flash_attention": Row(
        "attention", "Attention DotProductAttention", f"{_ATTENTION} {_PROMPT} scale_value=scale"
    ),
    "npu_incre_flash_attention": Row(
        "incremental_attention",
        "Attention DotProductAttention",
        f"{_ATTENTION} {_PAGES} actual_seq_lengths=kv_lens scale_value=scale",
    ),
    "npu_dynamic_quant": Row(
        "dynamic_quant", "DynamicQuant", "input=x smooth_scales=smooth group_index dst_type"
    ),
    "npu_dynamic_mx_quant": Row("mx_quant", "MxQuant", "input=x axis dst_type"),
    "npu_rms_norm": Row("rms_norm", "RmsNorm", "input=x gamma=weight epsilon"),
    "npu_add_rms_norm": Row("add_rms_norm", "RmsNorm", "x1=x x2=residual gamma=weight epsilon"),
    "npu_rotary_mul": Row("rotary", "Matmul", "input=x r1=cos r2=sin rotary_mode rotate"),
    "npu_swiglu": Row("swi_glu", "SwiGlu", "input=x dim"),
}
