// The activations of a linear op, prepared once in the form that a weight's tiles read.
#pragma once

#include <array>

#include "cpu/block/panels.h"
#include "cpu/schedule/grid.h"
#include "ops/linear.h"

namespace catlass::cpu {

// One run of a linear op, and how its kernel wants it done.
struct LinearRun {
  const LinearArgs& args;
  // With few rows, a block has them all, and streams each weight from memory straight into registers.
  // Otherwise a block has the rows that stay in the L2 cache, and decodes weights once for all of them.
  bool streams;
  bool splits_k;  // the schedule may ask for parts of K
  const Tiles& tiles;
  const Executor& executor;

  int64_t rows() const { return args.rows().count(); }
  int64_t k() const { return args.x.shape[-1]; }
  const Panels& weight(size_t part) const { return static_cast<const Panels&>(*args.parts[part]); }
  // A row in fp32: the input's own, or a copy in `scratch`.
  const float* float_row(int64_t row, float* scratch) const;
  // How many lanes should prepare the activations.
  int lanes() const;
};

// The product of some rows with some panels of a weight, over some k.
struct PanelProduct {
  const Panels& weight;
  Range block_rows;  // `scratch` keeps its contents between the calls for one block
  Range rows;
  Range panels;
  Range depth;  // starts on a multiple of 32
  float* sums;  // overwritten
  int64_t stride;
  float* scratch;
  BlockOutput output;

  float* sums_at(int64_t row, int64_t panel) const {
    return sums + (row - rows.begin) * stride + (panel - panels.begin) * kLanes;
  }
};

class Activations {
 public:
  virtual ~Activations() = default;
  virtual void multiply(const PanelProduct& product) const = 0;
  virtual int64_t scratch_floats(int64_t /*rows*/) const { return 0; }

  // What the blocks should look like.
  int64_t band = 1;  // a block's rows are a multiple of this
  int64_t most_rows = kMaxBlockRows;
  int64_t strip_width = kStrip;
  bool goes_band_by_band = false;    // a block may be multiplied and stored a few bands at a time
  bool streams_wide_strips = false;  // when streaming, a block may be wider than kStrip
  bool needs_whole_strips = false;   // a block is never narrower than kStrip
  int cost = 1;                      // of a multiply-add, relative to int8
};

// Prepares the activations that each weight needs. Weights that need the same form share it.
using ActivationsByPart = std::array<std::shared_ptr<const Activations>, LinearArgs::kMostParts>;
ActivationsByPart prepare_activations(const LinearRun& run);

// The forms for paired weights, and for rotated weights under int8 compute, each in a file of its name.
std::shared_ptr<const Activations> prepare_paired_rows(const LinearRun& run);
std::shared_ptr<const Activations> prepare_folded_rows(const LinearRun& run);
std::shared_ptr<const Activations> prepare_rotated_rows(const LinearRun& run);
// The same for the GGUF types that have a tile of their own.
std::shared_ptr<const Activations> prepare_gguf_rows(const LinearRun& run);

}  // namespace catlass::cpu
