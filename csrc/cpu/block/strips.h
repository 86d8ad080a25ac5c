// The right operand of a general product, packed in strips of 64 columns.
#pragma once

#include "cpu/block/operand_reader.h"

namespace catlass::cpu {

// Elements keep their own width. A strip is, by its type:
//   floats           [K][64]
//   narrow floats    what NarrowRun describes, with its scales after its codes
//   integers         four panels of ExactProduct's vectors; with 4 bits, two vectors share their bytes
//   2:4 sparse       what SparseRun describes
class Strips final : public PackedWeight {
 public:
  // A constant is packed at once. For one run, this only allocates, so that several threads can then write
  // different strips.
  Strips(const Operand& b, const Tiles& tiles, Lifetime lifetime);
  void write(const Operand& b, int64_t strip, const Tiles& tiles) const {
    write_to(at(strip), b, strip, tiles);
  }

  int64_t count() const { return ceil_div(n, kStrip); }
  int64_t bytes() const override { return checked_product(count(), strip_bytes_); }
  bool is_narrow() const { return !is_float(type_); }
  bool holds_nibbles() const { return type_ == DType::kInt4; }
  bool is_sparse() const { return is_sparse_; }
  // The first is for int8, and the second for fp16. `depth` and `k` start on a multiple of 32.
  SparseRun sparse(int64_t strip, int panels, Range depth) const {
    return {at(strip) + depth.begin / kSparseBlock * kSparseBlockBytes, panel_bytes(), panels,
            round_up(depth.size(), kSparseBlock)};
  }
  const uint8_t* sparse_halves(int64_t strip, int64_t k) const {
    return at(strip) + k / 8 * kSparseHalvesBytes;
  }
  FloatSlab floats(int64_t strip, int64_t k) const;
  // `depth` starts on a multiple of 32.
  NarrowRun narrow(int64_t strip, Range depth) const;
  const uint8_t* integers(int64_t strip, int64_t k) const {
    return at(strip) + k * kLanes * bits_of(type_) / 8;
  }
  int64_t panel_bytes() const { return code_bytes_ / kStripPanels; }

 private:
  void write_to(uint8_t* out, const Operand& b, int64_t strip, const Tiles& tiles) const;
  uint8_t* at(int64_t strip) const { return memory_.get() + strip * strip_bytes_; }
  void write_floats(const OperandReader& reader, Range lines, Range depth, uint8_t* out,
                    const Tiles& tiles) const;
  void write_narrow(const OperandReader& reader, Range lines, Range depth, uint8_t* out) const;
  void write_integers(const OperandReader& reader, Range lines, Range depth, uint8_t* out) const;
  void write_sparse(const Operand& b, Range lines, uint8_t* out) const;
  void write_scales(const Operand& b, Range lines, uint8_t* out) const;

  DType type_;
  DType scale_type_ = DType::kNone;
  DType rounding_;
  bool affine_ = false;
  bool is_sparse_;
  int64_t code_bytes_;
  int64_t strip_bytes_;
  std::shared_ptr<uint8_t> memory_;
};

}  // namespace catlass::cpu
