// Builds a Tiles table over one vector layer.
//
// An instruction set's file includes this inside an unnamed namespace, so that code built with its flags is
// never linked into a caller on an older CPU. For the same reason these files call no shared inline function.
// The instruction set's file must first define:
//
//   Vec                 16 floats, with + - * /
//   splat, fma, max, min, nearest, times_pow2, zero_below, sum_lanes, max_lanes, transpose
//   load, load_fp16, load_bf16 and the matching stores, all unaligned
//   transpose_halves    stores 32 columns of 16 rows of 16-bit elements, one after another
//   round_to_int8       stores 16 floats as int8, ties to even
//   product_to_uint8    stores 16 products as uint8; needed only if Dot has add_unsigned
//   decode<Bits>        field i of each 32-bit lane of a vector of codes, as floats
//   decode_e2m1         the same for fields of e2m1
//   load_int8, load_e5m2, load_e4m3_over_256   16 bytes as floats; the last takes a NaN for a number
//   Dot<Bits>           exact sums of products of weight codes and activation codes
//   E2m1Dot             Dot<4> for twice the levels of e2m1
//   ExactDot            the same for any int8 activation, -128 included, and any length
//   NibbleDot           ExactDot for codes below 16. If its kSteps is not 0, a Sum holds only that many.
//   Register            integer products within one register; see rotated.inl and gguf.inl
//   Shapes              how many rows and panels fit in its registers

// clang-format off: each file builds on those above it.
#include "cpu/tile/generic/common.inl"
#include "cpu/tile/generic/panel_cursor.inl"
#include "cpu/tile/generic/quantized.inl"
#include "cpu/tile/generic/dense.inl"
#include "cpu/tile/generic/narrow.inl"
#include "cpu/tile/generic/exact.inl"
#include "cpu/tile/generic/zero_points.inl"
#include "cpu/tile/generic/rotated.inl"
#include "cpu/tile/generic/sparse.inl"
#include "cpu/tile/generic/rows.inl"
#include "cpu/tile/generic/gguf.inl"
#include "cpu/tile/generic/attention.inl"
#include "cpu/tile/generic/int8_cache.inl"
#include "cpu/tile/generic/int8_attention.inl"
#include "cpu/tile/generic/probes.inl"
#include "cpu/epilogue/epilogue.inl"
#include "cpu/tile/generic/recurrent.inl"
// clang-format on

constexpr Tiles kTiles = {
    .int8_rows = Shapes::kInt8Rows,
    .decode_rows = Shapes::kDecodeRows,
    .dense_rows = Shapes::kDenseRows,
    .most_decoded_rows = Shapes::kMostDecodedRows,
    .rotated = {kFoldsSubScales, Shapes::int8_panels(Shapes::kInt8Rows), rotate, quantize_rotated,
                rotated_starts, unpack_rotated, widen_folded, rotated_product, scale_rotated},
    .folded = {},
    .quantize = quantize,
    .int8_product = int8_product,
    .decode_product = decode_product,
    .widen = widen,
    .gguf = kGgufTiles,
    .exact = exact_tiles<ExactDot>(),
    .exact_nibbles = exact_tiles<NibbleDot>(),
    .scale_integers = scale_integers,
    .remove_zero_points = remove_zero_points,
    .value_range = value_range,
    .quantize_uint8 = quantize_uint8,
    .dense_product = dense_product,
    .narrow_product = narrow_product,
    .widen_strip = widen_strip,
    .widen_nibbles = widen_nibbles,
    .expand_sparse = expand_sparse,
    .expand_sparse_halves = expand_sparse_halves,
    .sparse_product = sparse_product_if_any(),
    .convert = convert,
    .gather_rows = gather_rows,
    .quantize_row = quantize_row,
    .widen_codes = widen_codes,
    .narrow_codes = narrow_codes,
    .largest_magnitude = largest_magnitude,
    .dot = dot,
    .add_scaled_row = add_scaled_row,
    .mix_rows = mix_rows,
    .epilogue = epilogue,
    .norm = norm,
    .short_conv = short_conv,
    .recur = recur,
    .widen_cached = widen_cached,
    .narrow_cached = narrow_cached,
    .narrow_centred = narrow_centred,
    .transpose_keys = transpose_keys,
    .half_scores = half_scores,
    .softmax = softmax,
    .merge = merge,
    .rotate_head = rotate_head,
    .store_scaled = store_scaled,
    .pack_int8_block = pack_int8_block,
    .int8_attention = int8_attention,
    .probe_int8 = probe_int8,
    .probe_fp32 = probe_fp32,
    .probe_read = probe_read,
};
