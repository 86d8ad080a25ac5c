// What the ops of the form A times B have in common.
#pragma once

#include "nodes/library/library.h"
#include "nodes/weight_input.h"
#include "ops/stack.h"

namespace catlass {

// The attributes that say how A (input 0) and B (input 1) are stored. An op need not have them all.
struct ProductForm {
  ProductForm() = default;
  explicit ProductForm(const Node& node, const std::vector<DType>& packed_types = {});

  StackForm a, b;
  bool groups_along_k = false;
  bool group_counts = false;
};

// The size of an input's matrices that K does not use up.
Extent lines_of(const Node& node, int index, const StackForm& form);

// The output's extents, if the inputs' ranks are known. `group_list` is that input's index, or -1.
std::optional<std::vector<Extent>> product_extents(const Node& node, const ProductForm& form, int group_list);

std::vector<AttributeDef> with_product_attributes(std::vector<AttributeDef> attributes);

// The matrices of an op's B.
struct RightOperands final : PackedWeight {
  RightOperands(const Stack& stack, std::shared_ptr<void> owned = {})
      : PackedWeight(stack.first.lines, stack.first.k), stack(stack), owned(std::move(owned)) {}
  int64_t bytes() const override { return packed_bytes; }

  Stack stack;
  std::shared_ptr<void> owned;    // whatever the stack points into, apart from the node's inputs
  std::vector<Operand> matrices;  // filled in from the stack
  int64_t packed_bytes = 0;
};

class ProductAdapter : public KernelAdapter<ProductKernel, WeightsAdapter> {
 protected:
  using View = std::function<RightOperands(const Tensor& values, const Tensor& scales, const Tensor& extra)>;

  using KernelAdapter::KernelAdapter;

  // Without `packs`, even a constant is read as it is stored.
  void add_right_input(const Node& node, WeightInput::Indices indices, const View& view, bool packs = true);
  std::shared_ptr<const RightOperands> right(const Call& call, size_t index = 0) const {
    return std::static_pointer_cast<const RightOperands>(weights_[index].get(call));
  }
};

// One run of such an op: its operands, paired by batch or by group.
class PairedOperands {
 public:
  PairedOperands(Stack a, std::shared_ptr<const RightOperands> b, const ProductForm& form,
                 const Tensor& group_list);

  int64_t m() const { return a_.first.lines; }
  int64_t n() const { return b_->stack.first.lines; }
  int64_t k() const { return a_.first.k; }
  // -1 without a group_list.
  int64_t groups() const { return grouping_ ? std::ssize(grouping_->groups) : -1; }
  bool along_k() const { return grouping_ && grouping_->along_k; }
  const Shape& y_shape() const { return pairing_.y_shape; }
  // The rows of Y that some product writes.
  int64_t used_rows() const {
    return n() && !pairing_.unwritten.empty() ? pairing_.unwritten.begin / n() : y_shape().rows();
  }

  // Lists the products, which point into this object, and zeroes the part of `y` that no group covers. `y` is
  // null for a chain. `complete` adds each product's epilogue.
  ProductArgs lower(void* y, DType y_type, const std::function<void(const Pair&, Product&)>& complete);

 private:
  Stack a_;
  std::shared_ptr<const RightOperands> b_;
  std::optional<Grouping> grouping_;
  Pairing pairing_;
  std::deque<Operand> slices_;
};

}  // namespace catlass
