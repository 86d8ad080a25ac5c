#include "cpu/known_answer.h"

#include <vector>

#include "cpu/block/panels.h"

namespace catlass::cpu {
namespace {

constexpr int kDepth = 64;

// A matrix unit must give the bits of the vector tiles.
bool matrix_unit_matches(const Tiles& tiles, const PanelRun& run, const ExactPanels& codes) {
  float x[kMatrixRows][kDepth], found[kMatrixRows][kLanes], expected[kLanes];
  const void* rows[kMatrixRows];
  int8_t integers[kMatrixRows][kDepth];
  for (int i = 0; i < kMatrixRows; ++i) {
    for (int k = 0; k < kDepth; ++k) x[i][k] = integers[i][k] = static_cast<int8_t>(128 + i * 29 + k * k);
    rows[i] = x[i];
  }
  BandGroup band[kDepth / 32];
  tiles.bands->quantize(rows, DType::kFloat32, kDepth, 32, band);
  tiles.bands->product({band, 0, 1, run, found[0], kLanes});
  for (int i = 0; i < kMatrixRows; ++i) {
    Int8Group groups[kDepth / 32];
    tiles.quantize(x[i], DType::kFloat32, kDepth, 32, groups, 1);
    tiles.int8_product({groups, 1, run, expected, kLanes, false});
    if (!std::ranges::equal(found[i], expected)) return false;
  }
  if (run.format.bits != 8) return true;
  int32_t words[kMatrixRows][kDepth / 4], tall[kMatrixRows][kLanes], low[kLanes];
  tiles.exact.pack(reinterpret_cast<uint8_t*>(integers), 0, sizeof integers, sizeof integers, words[0]);
  tiles.exact.tall_product(
      {words[0], kDepth / 4, kMatrixRows, codes.codes, 0, 1, kDepth, tall[0], kLanes, false, codes.codes});
  for (int i = 0; i < kMatrixRows; ++i) {
    tiles.exact.product({words[i], 0, 1, codes.codes, 0, 1, kDepth, low, kLanes, false, codes.codes});
    if (!std::ranges::equal(tall[i], low)) return false;
  }
  return true;
}

bool products_match(const Tiles& tiles, const WeightFormat& format) {
  const int bits = format.bits;
  // Columns 0 and 1 hold the largest and the smallest code, which are the first to saturate.
  const int row_bytes = kDepth * bits / 8;
  std::vector<uint8_t> codes(kLanes * row_bytes);
  for (size_t i = 0; i < codes.size(); ++i) {
    const size_t column = i / row_bytes;
    codes[i] = column == 0 ? 255 : column == 1 ? 0 : static_cast<uint8_t>(i * 37 + column);
  }
  const std::vector<float> scales(kLanes, 0.5f);
  const std::vector<uint8_t> powers(kLanes, 126);
  const Tensor halves = format.has_e8m0_scales ? Tensor{DType::kUint8, {kLanes}, powers.data()}
                                               : Tensor{DType::kFloat32, {kLanes}, scales.data()};
  const WeightView view = view_blocked_weight({kLanes, kDepth, bits, kDepth},
                                              {DType::kUint8, {kLanes, row_bytes}, codes.data()}, halves, {});
  const Panels packed(view, Lifetime::kOneRun);
  const PanelRun run = packed.run({0, 1}, {0, kDepth});

  float x[kDepth];
  for (int k = 0; k < kDepth; ++k) x[k] = static_cast<float>(k < 32 ? 127 : (k - 32) * 8 - 127);
  Int8Group groups[kDepth / 32];
  float widened[kDepth * kLanes], results[5][kLanes];
  tiles.quantize(x, DType::kFloat32, kDepth, 32, groups, 1);
  tiles.int8_product({groups, 1, run, results[0], kLanes, false});
  // Two rows take another tile on some instruction sets.
  const Int8Group twice[] = {groups[0], groups[0], groups[1], groups[1]};
  tiles.int8_product({twice, 2, run, results[3], kLanes, false});
  tiles.decode_product({x, kDepth, 1, run, results[1], kLanes});
  tiles.widen(run, widened);
  tiles.dense_product(
      {x, kDepth, 1, widened, DType::kFloat32, 0, kLanes, 1, kDepth, results[2], kLanes, false, 0});

  const std::vector<uint8_t> lowest(kDepth, 0x80);
  int32_t words[kDepth / 2], exact[kLanes];
  tiles.exact.pack(lowest.data(), 0, kDepth, kDepth, words);
  if (bits == 8)
    tiles.exact.product(
        {words, 0, 1, packed.exact({0, 1}, 0).codes, 0, 1, kDepth, exact, kLanes, false, run.data});

  for (int column = 0; column < kLanes; ++column) {
    double expected = 0;
    for (int k = 0; k < kDepth; ++k) expected += x[k] * view.at(column, k);
    int32_t whole = 0;
    for (int k = 0; k < kDepth; ++k) whole += -128 * view.values.code(column, k);
    if (bits == 8 && exact[column] != whole) return false;
    for (const auto& result : results) {
      if (result[column] != expected) return false;
    }
  }
  return !tiles.has_matrix_unit() || matrix_unit_matches(tiles, run, packed.exact({0, 1}, 0));
}

bool nibbles_match(const Tiles& tiles) {
  const std::vector<uint8_t> lowest(kDepth, 0x80), highest(kDepth * kLanes, 15);
  int32_t words[kDepth / 2], sums[kLanes];
  tiles.exact_nibbles.pack(lowest.data(), 0, kDepth, kDepth, words);
  tiles.exact_nibbles.product(
      {words, 0, 1, highest.data(), 0, 1, kDepth, sums, kLanes, false, highest.data()});
  return std::count(sums, sums + kLanes, -128 * 15 * kDepth) == kLanes;
}

// Every finite code of a narrow float, each in a column of its own.
bool decoding_matches(const Tiles& tiles, DType type) {
  const int count = type == DType::kFloat4E2M1 ? 16 : 256, stride = type == DType::kFloat4E2M1 ? 4 : 1;
  for (int first = 0; first < count; first += kStrip) {
    uint8_t codes[kMxBlock * kStrip] = {};
    float x[kMxBlock] = {1}, sums[kStrip] = {};
    for (int j = 0; j < kStrip; ++j) codes[j * stride] = static_cast<uint8_t>((first + j) % count);
    tiles.narrow_product(
        {x, 0, 1, {codes, type, 0, kMxBlock, nullptr, DType::kNone, nullptr, DType::kNone}, sums});
    for (int j = 0; j < kStrip; ++j) {
      const float expected = widen_narrow(codes[j * stride], type);
      if (expected == expected && sums[j] != expected) return false;
    }
  }
  return true;
}

bool pairs_match(const PairTiles& tiles) {
  float a[kMxBlock], b[kMxBlock * kLanes], sums[kStrip] = {};
  uint32_t a_pairs[kMxBlock / 2], b_pairs[kMxBlock / 2 * kStrip];
  for (int k = 0; k < kMxBlock; ++k) a[k] = static_cast<float>(k - 9);
  for (int i = 0; i < kMxBlock * kLanes; ++i) b[i] = static_cast<float>(i % 23 - 7);
  tiles.pack_row(a, kMxBlock, a_pairs);
  tiles.pack_slab(b, DType::kFloat32, 0, kLanes, 1, kMxBlock, b_pairs);
  tiles.product({a_pairs, 0, 1, b_pairs, kMxBlock / 2, sums});
  for (int i = 0; i < kMxBlock * kLanes; ++i) sums[i % kLanes] -= a[i / kLanes] * b[i];
  return std::count(sums, sums + kStrip, 0.0f) == kStrip;
}

}  // namespace

bool gives_known_answers(const Tiles& tiles) {
  return (!tiles.pairs || pairs_match(*tiles.pairs)) && products_match(tiles, Int4::kFormat) &&
         products_match(tiles, Int8::kFormat) && products_match(tiles, Mxfp4::kFormat) &&
         nibbles_match(tiles) && decoding_matches(tiles, DType::kFloat8E4M3) &&
         decoding_matches(tiles, DType::kFloat8E5M2) && decoding_matches(tiles, DType::kFloat4E2M1);
}

}  // namespace catlass::cpu
