// Tensors as stacks of matrices, and how two stacks pair up into products.
#pragma once

#include <optional>
#include <vector>

#include "ops/layout.h"
#include "ops/operand.h"

namespace catlass {

enum class BatchLayout { kNormal, kBsngd, kSbngd };
constexpr const char* kBatchLayoutNames[] = {"normal", "BSNGD", "SBNGD"};
constexpr const char* kMatrixFormatNames[] = {"nd", "nz", "nz32"};

// The axis that holds a matrix's rows. Its columns are on the last.
int row_axis(BatchLayout layout, int rank);

// How to read a tensor. A size of -1 is that of the stored matrix, padding included.
struct StackForm {
  DType packed_type = DType::kNone;  // of the elements of a uint8 tensor
  Layout format = Layout::kNd;
  bool k_first = false;
  BatchLayout batch_layout = BatchLayout::kNormal;
  int64_t lines = -1;
  int64_t k = -1;
  bool leading_part = false;  // the sizes may be anything up to the stored ones
};

struct Stack {
  // `name` is the input's, for errors.
  Stack(const char* name, const Tensor& tensor, const StackForm& form);

  // Checks their shapes. `coarse` is optional.
  void add_mx_scales(const Tensor& fine, const Tensor& coarse);
  int64_t count() const { return batch.count(); }
  Operand matrix(int64_t index) const;
  void require_matrix() const;

  const char* name;
  Shape batch;
  Operand first;

 private:
  Shape strides_;
};

// Reads a group_list as ranges of an axis.
std::vector<Range> read_groups(const Tensor& list, bool holds_counts, int64_t axis_size);

struct Grouping {
  std::vector<Range> groups;
  bool along_k = false;
};

// One product of a batched or grouped op.
struct Pair {
  int64_t a_index;
  int64_t b_index;
  int64_t group;
  Range rows;
  Range depth;
  int64_t y_start;
};

struct Pairing {
  Pairing(const Stack& a, const Stack& b, const std::optional<Grouping>& grouping, BatchLayout layout);

  Shape y_shape;
  int64_t ldy;
  std::vector<Pair> pairs;
  Range unwritten;  // the elements of Y past the last group
};

}  // namespace catlass
