#include "cpu/block/operand_reader.h"

#include <array>
#include <cstring>

#include "core/buffer.h"

namespace catlass::cpu {
namespace {

// Every e2m1 value is an e5m2 one, which the tiles widen.
const std::array<uint8_t, 16> kE2m1AsE5m2 = [] {
  std::array<uint8_t, 16> codes;
  for (int code = 0; code < 16; ++code)
    codes[code] = narrow(widen_narrow(code, DType::kFloat4E2M1), narrow_format(DType::kFloat8E5M2));
  return codes;
}();

void unpack_nibbles(const uint8_t* __restrict bytes, int64_t first, int64_t count, uint8_t sign,
                    uint8_t* __restrict out) {
  const auto extend = [sign](int nibble) { return static_cast<uint8_t>((nibble ^ sign) - sign); };
  if (first % 2) {
    *out++ = extend(bytes[first++ / 2] >> 4);
    --count;
  }
  bytes += first / 2;
  for (int64_t i = 0; i < count / 2; ++i) {
    out[2 * i] = extend(bytes[i] & 15);
    out[2 * i + 1] = extend(bytes[i] >> 4);
  }
  if (count % 2) out[count - 1] = extend(bytes[count / 2] & 15);
}

}  // namespace

template <class Use>
void OperandReader::for_each_run(int64_t row, Range columns, Use use) const {
  const int64_t run = operand_.run;
  for (int64_t column = columns.begin; column < columns.end;) {
    const int64_t left = columns.end - column;
    const int64_t count = run ? std::min(left, run - (operand_.first_column + column) % run) : left;
    use(operand_.place(row, column), column - columns.begin, count);
    column += count;
  }
}

void OperandReader::read_codes(int64_t row, Range columns, uint8_t* out) const {
  const uint8_t* bytes = static_cast<const uint8_t*>(operand_.data);
  const bool nibbles = operand_.type == DType::kInt4 || operand_.type == DType::kFloat4E2M1;
  for_each_run(row, columns, [&](int64_t place, int64_t offset, int64_t count) {
    if (nibbles)
      return unpack_nibbles(bytes, place, count, operand_.type == DType::kInt4 ? 8 : 0, out + offset);
    std::memcpy(out + offset, bytes + place, count);
  });
}

// `out` holds whole vectors.
void OperandReader::read_floats(int64_t row, Range columns, float* out) const {
  const Operand& from = operand_;
  const int64_t count = columns.size();
  if (is_float(from.type)) {
    for_each_run(row, columns, [&](int64_t place, int64_t offset, int64_t size) {
      tiles_.convert(advance(from.data, from.type, place), from.type, out + offset, DType::kFloat32, size);
    });
  } else {
    uint8_t codes[kSlab] = {};
    read_codes(row, columns, codes);
    const bool nibbles = from.type == DType::kFloat4E2M1;
    for (int64_t i = 0; nibbles && i < count; ++i) codes[i] = kE2m1AsE5m2[codes[i]];
    tiles_.widen_codes(codes, nibbles ? DType::kFloat8E5M2 : from.type, count, out);
  }
  if (from.factors) {
    const int64_t line = from.k_first ? columns.begin : row;
    for (int64_t i = 0; from.k_first && i < count; ++i)
      out[i] = (out[i] + from.offsets[line + i]) * from.factors[line + i];
    for (int64_t i = 0; !from.k_first && i < count; ++i)
      out[i] = (out[i] + from.offsets[line]) * from.factors[line];
    float rounded[kSlab];
    tiles_.convert(out, DType::kFloat32, rounded, from.rounding, count);
    tiles_.convert(rounded, from.rounding, out, DType::kFloat32, count);
  }
  if (from.fine_scales && from.k_first) {
    for (int64_t i = 0; i < count; ++i) out[i] *= from.block_scale(columns.begin + i, row / kMxBlock);
  } else if (from.fine_scales) {
    for (int64_t block = columns.begin / kMxBlock; block * kMxBlock < columns.end; ++block) {
      const Range depth = piece(columns.end, kMxBlock, block).intersect(columns);
      const float scale = from.block_scale(row, block);
      for (int64_t i = depth.begin; i < depth.end; ++i) out[i - columns.begin] *= scale;
    }
  }
  for (int64_t i = 0; from.hf32 != Hf32::kOff && i < count; ++i) out[i] = round_hf32(out[i], from.hf32);
  for (int64_t i = 0; from.negated && i < count; ++i) out[i] = -out[i];
}

bool OperandReader::is_plain() const {
  return is_float(operand_.type) && !operand_.run && operand_.hf32 == Hf32::kOff && !operand_.negated;
}

const void* OperandReader::view_line(int64_t line, int64_t k) const {
  // A stored column of width 1 is contiguous too.
  if (!is_plain() || operand_.row_starts || (operand_.k_first && operand_.row_stride != 1)) return nullptr;
  return advance(operand_.data, operand_.type,
                 operand_.k_first ? operand_.place(k, line) : operand_.place(line, k));
}

FloatSlab OperandReader::view_slab(Range lines, Range depth) const {
  const Operand& b = operand_;
  if (!is_plain() || !b.k_first) return {};
  if (!b.row_starts && lines.size() % kLanes == 0)
    return {advance(b.data, b.type, b.place(depth.begin, lines.begin)), b.type, kLanes, b.row_stride};
  if (!b.row_starts || !b.has_slack || b.type != DType::kFloat32) return {};
  return {advance(b.data, b.type, b.start + b.first_column + lines.begin), b.type, kLanes, 0,
          b.row_starts + b.first_row + depth.begin};
}

void OperandReader::read_lines(Range lines, Range depth, float* out, int64_t stride) const {
  if (!operand_.k_first) {
    for (int64_t line = lines.begin; line < lines.end; ++line, out += stride) read_floats(line, depth, out);
    return;
  }
  alignas(kCacheLine) float stored[kLanes][kStrip], turned[kStrip][kLanes];
  for (int64_t first = 0; first < depth.size(); first += kLanes) {
    const void* rows[kLanes];
    for (int64_t j = 0; j < kLanes; ++j) {
      rows[j] = stored[first + j < depth.size() ? j : 0];
      if (first + j < depth.size()) read_floats(depth.begin + first + j, lines, stored[j]);
    }
    tiles_.transpose_keys(rows, DType::kFloat32, lines.size(), turned[0]);
    for (int64_t line = 0; line < lines.size(); ++line)
      std::memcpy(out + line * stride + first, turned[line], sizeof turned[line]);
  }
}

FloatSlab OperandReader::read_slab(Range lines, Range depth, float* out) const {
  const bool plain = is_plain();
  if (operand_.k_first && plain) {
    int64_t starts[kSlab];
    for (int64_t k = 0; k < depth.size(); ++k) starts[k] = operand_.place(depth.begin + k, lines.begin);
    tiles_.gather_rows(operand_.data, operand_.type, starts, depth.size(), lines.size(), out);
    return {out, DType::kFloat32, kLanes, kStrip};
  }
  if (operand_.k_first) {
    for (int64_t k = 0; k < depth.size(); ++k) {
      float* row = out + k * kStrip;
      read_floats(depth.begin + k, lines, row);
      std::fill(row + lines.size(), row + round_up(lines.size(), kLanes), 0.0f);
    }
    return {out, DType::kFloat32, kLanes, kStrip};
  }
  alignas(kCacheLine) float decoded[kLanes][kSlab];
  for (int64_t first = 0; first < lines.size(); first += kLanes) {
    const void* rows[kLanes];
    for (int64_t j = 0; j < kLanes; ++j) {
      const int64_t line = lines.begin + first + j;
      if (line < lines.end && !plain) read_floats(line, depth, decoded[j]);
      rows[j] = line >= lines.end ? rows[0] : plain ? view_line(line, depth.begin) : decoded[j];
    }
    tiles_.transpose_keys(rows, plain ? operand_.type : DType::kFloat32, depth.size(), out + first * kSlab);
  }
  return {out, DType::kFloat32, kLanes * kSlab, kLanes};
}

void OperandReader::read_code_lines(Range lines, Range depth, uint8_t* out, int64_t stride) const {
  if (!operand_.k_first) {
    for (int64_t line = lines.begin; line < lines.end; ++line, out += stride) read_codes(line, depth, out);
    return;
  }
  uint8_t stored[kStrip];
  for (int64_t k = 0; k < depth.size(); ++k) {
    read_codes(depth.begin + k, lines, stored);
    for (int64_t line = 0; line < lines.size(); ++line) out[line * stride + k] = stored[line];
  }
}

void OperandReader::read_code_panels(Range lines, Range depth, uint8_t* out, int64_t panel_bytes) const {
  const int64_t words = ceil_div(depth.size(), 4);
  const int64_t panels = ceil_div(lines.size(), kLanes);
  const uint8_t offset = operand_.code_offset();
  for (int64_t word = 0; operand_.k_first && word < words; ++word) {
    uint8_t rows[4][kStrip] = {};
    for (int64_t i = 0; i < 4 && 4 * word + i < depth.size(); ++i)
      read_codes(depth.begin + 4 * word + i, lines, rows[i]);
    for (int64_t panel = 0; panel < panels; ++panel) {
      uint8_t* vector = out + panel * panel_bytes + word * 4 * kLanes;
      for (int j = 0; j < kLanes; ++j) {
        for (int i = 0; i < 4; ++i) vector[4 * j + i] = rows[i][panel * kLanes + j] + offset;
      }
    }
  }
  for (int64_t panel = 0; !operand_.k_first && panel < panels; ++panel) {
    // Four codes move as one float, whose bits the transposition keeps.
    alignas(kCacheLine) float stored[kLanes][kSlab / 4] = {}, turned[kSlab / 4 * kLanes];
    const void* rows[kLanes];
    for (int64_t j = 0; j < kLanes; ++j) {
      const int64_t line = lines.begin + panel * kLanes + j;
      if (line < lines.end) read_codes(line, depth, reinterpret_cast<uint8_t*>(stored[j]));
      rows[j] = stored[j];
    }
    tiles_.transpose_keys(rows, DType::kFloat32, round_up(words, kLanes), turned);
    const uint8_t* codes = reinterpret_cast<const uint8_t*>(turned);
    for (int64_t i = 0; i < words * 4 * kLanes; ++i) out[panel * panel_bytes + i] = codes[i] + offset;
  }
}

}  // namespace catlass::cpu
