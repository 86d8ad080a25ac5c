"""The signatures of torch_npu 2.13's ops, for its stand-in. A test compares them with the wheel's."""


def _optional(kind: str, names: str) -> str:
    return ", ".join(f"{kind}? {name}=None" for name in names.split())


def _schema(*arguments: str, results: str = "Tensor") -> str:
    return f"({', '.join(arguments)}) -> {results}"


_PAIR, _TRIPLE = "(Tensor, Tensor)", "(Tensor, Tensor, Tensor)"
_QKV = "Tensor query, Tensor key, Tensor value, *"


def _grouped(group_list: str, *last: str) -> str:
    return _schema(
        "Tensor[] x, Tensor[] weight, *",
        _optional("Tensor[]", "bias scale offset antiquant_scale antiquant_offset per_token_scale"),
        _optional(group_list, "group_list"),
        _optional("Tensor[]", "activation_input activation_quant_scale activation_quant_offset"),
        "int? split_item=0, int? group_type=None, int? group_list_type=0, int? act_type=0",
        *last,
        results="Tensor[]",
    )


SCHEMAS = {
    "npu_quant_matmul": _schema(
        "Tensor x1, Tensor x2, Tensor scale, *",
        _optional("Tensor", "offset pertoken_scale bias"),
        _optional("int", "output_dtype x1_dtype x2_dtype pertoken_scale_dtype scale_dtype"),
        "int[]? group_sizes=None, Tensor? y_scale=None",
    ),
    "npu_weight_quant_batchmatmul": _schema(
        "Tensor x, Tensor weight, Tensor antiquant_scale",
        _optional("Tensor", "antiquant_offset quant_scale quant_offset bias"),
        "int antiquant_group_size=0, int inner_precise=0, int? weight_dtype=None",
    ),
    "npu_convert_weight_to_int4pack": _schema("Tensor weight, int inner_k_tiles=0"),
    "npu_grouped_matmul": _grouped(
        "Tensor",
        "int[]? tuning_config=None",
        _optional("int", "output_dtype x_dtype weight_dtype scale_dtype per_token_scale_dtype"),
    ),
    "npu_grouped_matmul.List": _grouped("int[]", "ScalarType? output_dtype=None"),
    "npu_grouped_matmul_swiglu_quant": _schema(
        "Tensor x, Tensor weight, Tensor group_list, Tensor weight_scale, Tensor x_scale, *",
        _optional("Tensor", "bias offset"),
        results=_TRIPLE,
    ),
    "npu_grouped_matmul_swiglu_quant_v2": _schema(
        "Tensor x, Tensor[] weight, Tensor[] weight_scale, Tensor x_scale, Tensor group_list, *",
        "Tensor? smooth_scale=None, Tensor[]? weight_assist_matrix=None, Tensor? bias=None",
        "int? dequant_mode=0, int? dequant_dtype=6, int? quant_mode=0, int? quant_dtype=1",
        "int? group_list_type=0, int[]? tuning_config=None",
        _optional("int", "x_dtype weight_dtype weight_scale_dtype x_scale_dtype"),
        results=_PAIR,
    ),
    "npu_grouped_matmul_finalize_routing": _schema(
        "Tensor x, Tensor w, Tensor group_list, *",
        _optional("Tensor", "scale bias offset pertoken_scale shared_input logit row_index"),
        "ScalarType? dtype=None, float? shared_input_weight=1., int? shared_input_offset=0",
        "int? output_bs=0, int? group_list_type=1, int[]? tuning_config=None",
        _optional("int", "x_dtype w_dtype scale_dtype pertoken_scale_dtype"),
    ),
    "npu_transpose_batchmatmul": _schema(
        "Tensor input, Tensor weight, *",
        _optional("Tensor", "bias scale"),
        _optional("int[]", "perm_x1 perm_x2 perm_y"),
        "int? batch_split_factor=1",
    ),
    "npu_fused_infer_attention_score": _schema(
        _QKV,
        _optional("Tensor", "pse_shift atten_mask"),
        _optional("SymInt[]", "actual_seq_lengths actual_seq_lengths_kv"),
        _optional(
            "Tensor",
            """dequant_scale1 quant_scale1 dequant_scale2 quant_scale2 quant_offset2 antiquant_scale
            antiquant_offset key_antiquant_scale key_antiquant_offset value_antiquant_scale
            value_antiquant_offset block_table query_padding_size kv_padding_size key_shared_prefix
            value_shared_prefix""",
        ),
        "SymInt[]? actual_shared_prefix_len=None",
        _optional("Tensor", "query_rope key_rope key_rope_antiquant_scale"),
        "int num_heads=1, float scale=1., int pre_tokens=2147483647, int next_tokens=2147483647",
        'str input_layout="BSH", int num_key_value_heads=0, int sparse_mode=0, int inner_precise=0',
        "int block_size=0, int antiquant_mode=0, int key_antiquant_mode=0, int value_antiquant_mode=0",
        "bool softmax_lse_flag=False",
        results=_PAIR,
    ),
    "npu_prompt_flash_attention": _schema(
        _QKV,
        _optional("Tensor", "padding_mask atten_mask pse_shift"),
        "int[]? actual_seq_lengths=None",
        _optional("Tensor", "deq_scale1 quant_scale1 deq_scale2 quant_scale2 quant_offset2"),
        "int num_heads=1, float scale_value=1., int pre_tokens=2147483647, int next_tokens=0",
        'str input_layout="BSH", int num_key_value_heads=0',
        "int[]? actual_seq_lengths_kv=None, int sparse_mode=0",
    ),
    "npu_incre_flash_attention": _schema(
        _QKV,
        _optional("Tensor", "padding_mask atten_mask pse_shift"),
        "SymInt[]? actual_seq_lengths=None",
        _optional(
            "Tensor",
            """antiquant_scale antiquant_offset block_table dequant_scale1 quant_scale1 dequant_scale2
            quant_scale2 quant_offset2 kv_padding_size""",
        ),
        'int num_heads=1, float scale_value=1., str input_layout="BSH", int num_key_value_heads=0',
        "int block_size=0, int inner_precise=1",
    ),
    "npu_dynamic_quant": _schema(
        "Tensor input, *",
        _optional("Tensor", "smooth_scales group_index"),
        'int? dst_type=None, str quant_mode="pertoken", float dst_type_max=0.',
        results=_PAIR,
    ),
    "npu_dynamic_mx_quant": _schema(
        'Tensor input, *, int axis=-1, str round_mode="rint", int dst_type=296, int block_size=32',
        "int? scale_alg=0, float dst_type_max=0., float max_low_bound=0.",
        results=_PAIR,
    ),
    "npu_rms_norm": _schema("Tensor input, Tensor gamma, float epsilon=1e-06", results=_PAIR),
    "npu_add_rms_norm": _schema("Tensor x1, Tensor x2, Tensor gamma, float epsilon=1e-06", results=_TRIPLE),
    "npu_rotary_mul": _schema(
        'Tensor input, Tensor r1, Tensor r2, str rotary_mode="half", Tensor? rotate=None'
    ),
    "npu_swiglu": _schema("Tensor input, int dim=-1"),
}

# torch_npu's own numbers for types, which it offers as attributes.
TYPE_NUMBERS = {
    "float32": 256,
    "float16": 257,
    "int8": 258,
    "int32": 259,
    "bfloat16": 283,
    "float8_e5m2": 291,
    "float8_e4m3fn": 292,
    "float4_e2m1fn_x2": 296,
}
