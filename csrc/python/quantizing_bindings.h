// The Python module's part for quantizing/block_rounding.h.
#pragma once

#include "python/asking.h"

namespace catlass::python {

// The arguments are the inputs of BlockRounding. Returns its outputs: levels, scales and errors.
inline py::tuple round_block(const Floats& levels, const Floats& original, const Floats& updated,
                             const Floats& scales, const Floats& shares, const Floats& costs) {
  constexpr py::ssize_t kColumns = quantizing::kBlockColumns;
  const py::ssize_t rows = original.size() / kColumns;
  const bool has_both_signs = levels.size() > 1 && levels.at(0) < 0 && levels.at(levels.size() - 1) > 0;
  if (!has_both_signs || original.size() % kColumns || updated.size() != original.size() ||
      scales.ndim() != 2 || !scales.shape(0) || scales.shape(1) != rows ||
      shares.size() != kColumns * kColumns || costs.size() != kColumns)
    throw py::value_error("the arrays of a block do not fit each other");
  Floats chosen_levels({kColumns, rows}), chosen_scales(rows), errors({kColumns, rows});
  const quantizing::BlockRounding block{.rows = rows,
                                        .candidates = scales.shape(0),
                                        .levels = span_of(levels),
                                        .original = original.data(),
                                        .updated = updated.data(),
                                        .scales = scales.data(),
                                        .shares = shares.data(),
                                        .costs = costs.data(),
                                        .chosen_levels = chosen_levels.mutable_data(),
                                        .chosen_scales = chosen_scales.mutable_data(),
                                        .errors = errors.mutable_data()};
  {
    const py::gil_scoped_release unlocked;
    catlass_round_block(block);
  }
  return py::make_tuple(chosen_levels, chosen_scales, errors);
}

}  // namespace catlass::python
