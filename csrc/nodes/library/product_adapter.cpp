#include "nodes/library/product_adapter.h"

#include <array>

namespace catlass {
namespace {

// Packing pads each matrix, which a larger batch of small ones cannot afford.
constexpr int64_t kMostPackedMatrices = 4096;

std::optional<Grouping> read_grouping(const Stack& a, const ProductForm& form, const Tensor& list) {
  if (!list) return std::nullopt;
  if (form.groups_along_k && !form.a.k_first) fail("group_axis=k needs trans_a=1");
  return Grouping{read_groups(list, form.group_counts, form.groups_along_k ? a.first.k : a.first.lines),
                  form.groups_along_k};
}

std::vector<Extent> batch_of(const Node& node, int index, const StackForm& form) {
  const int rank = node.input(index).shape.rank();
  const int axes = form.format == Layout::kNd ? 2 : 4;
  std::vector<Extent> extents;
  for (int axis = 0; axis <= rank - axes; ++axis) {
    if (axis != (axes == 4 ? rank - 4 : row_axis(form.batch_layout, rank))) extents.push_back({index, axis});
  }
  return extents;
}

}  // namespace

ProductForm::ProductForm(const Node& node, const std::vector<DType>& packed_types) {
  const auto has = [&](const char* key) { return node.attributes.contains(key); };
  a.k_first = node.flag("trans_a");
  b.k_first = !node.flag("trans_b");
  if (has("b_format")) b.format = static_cast<Layout>(node.choice("b_format", kMatrixFormatNames));
  if (has("a_type")) a.packed_type = read_packed_type(node, "a_type", packed_types);
  if (has("b_type")) b.packed_type = read_packed_type(node, "b_type", packed_types);
  if (has("m")) a.lines = node.integer("m");
  if (has("n")) b.lines = node.integer("n");
  if (has("k")) a.k = b.k = node.integer("k");
  if (has("batch_layout"))
    a.batch_layout = b.batch_layout =
        static_cast<BatchLayout>(node.choice("batch_layout", kBatchLayoutNames));
  if (has("group_axis")) groups_along_k = node.choice("group_axis", std::array{"m", "k"});
  if (has("group_list_type")) group_counts = node.flag("group_list_type");
  if (!has("extent") || node.list("extent").empty()) return;
  const std::vector<int64_t>& extent = node.list("extent");
  if (extent.size() != 3 || std::ranges::min(extent) < 0)
    fail("attribute extent is [", join(extent), "], but needs [m, n, k]");
  a.lines = extent[0];
  b.lines = extent[1];
  a.k = b.k = extent[2];
  a.leading_part = b.leading_part = true;
}

Extent lines_of(const Node& node, int index, const StackForm& form) {
  if (form.lines >= 0) return {.size = form.lines};
  const Shape& shape = node.input(index).shape;
  const int64_t in_item = node.input(index).dtype == DType::kUint8 ? 2 : 1;
  if (form.format != Layout::kNd)
    return form.k_first ? Extent::product(shape[-4], shape[-1] * in_item)
                        : Extent::product(shape[-3], shape[-2]);
  if (!form.k_first) return {index, row_axis(form.batch_layout, shape.rank())};
  return in_item == 1 ? Extent{index, shape.rank() - 1} : Extent::product(shape[-1], in_item);
}

std::optional<std::vector<Extent>> product_extents(const Node& node, const ProductForm& form,
                                                   int group_list) {
  if (node.input(0).shape.rank() < 2 || node.input(1).shape.rank() < (form.b.format == Layout::kNd ? 2 : 4))
    return {};
  const Extent m = lines_of(node, 0, form.a), n = lines_of(node, 1, form.b);
  if (group_list >= 0 && node.input(group_list)) {
    if (!form.groups_along_k) return {{m, n}};
    return {{node.input(group_list).shape.rank() == 1 ? Extent{group_list, 0} : Extent{}, m, n}};
  }
  std::vector<Extent> longer = batch_of(node, 0, form.a), shorter = batch_of(node, 1, form.b);
  if (longer.size() < shorter.size()) std::swap(longer, shorter);
  const auto size = [&](const Extent& extent) { return node.input(extent.input).shape[extent.axis]; };
  for (size_t back = 1; back <= shorter.size(); ++back) {
    Extent &kept = longer.end()[-back], &other = shorter.end()[-back];
    const int64_t kept_size = size(kept);
    const int64_t other_size = size(other);
    if (other_size != 1)
      kept = kept_size == 1
                 ? other
                 : Extent{.size = std::min(kept_size, other_size) < 0 ? -1 : std::max(kept_size, other_size)};
  }
  longer.insert(longer.begin() + row_axis(form.a.batch_layout, static_cast<int>(longer.size()) + 2), m);
  longer.push_back(n);
  return longer;
}

std::vector<AttributeDef> with_product_attributes(std::vector<AttributeDef> attributes) {
  attributes.insert(attributes.end(), {{"trans_a", 0},
                                       {"trans_b", 0},
                                       {"b_format", "nd"},
                                       {"n", -1},
                                       {"k", -1},
                                       {"out_dtype", 0},
                                       {"variant", "auto"}});
  return attributes;
}

void ProductAdapter::add_right_input(const Node& node, WeightInput::Indices indices, const View& view,
                                     bool packs) {
  add_weight(node, indices, view, [this, packs](RightOperands b, Lifetime lifetime) {
    const bool packs_now = packs && lifetime == Lifetime::kConstant && b.stack.count() <= kMostPackedMatrices;
    for (int64_t index = 0; index < b.stack.count(); ++index) {
      Operand& matrix = b.matrices.emplace_back(b.stack.matrix(index));
      if (packs_now) matrix.packed = kernel_->pack(matrix);
      if (matrix.packed) b.packed_bytes += matrix.packed->bytes();
    }
    if (b.packed_bytes > 0) b.owned = nullptr;
    return std::make_shared<RightOperands>(std::move(b));
  });
}

PairedOperands::PairedOperands(Stack a, std::shared_ptr<const RightOperands> b, const ProductForm& form,
                               const Tensor& group_list)
    : a_(std::move(a)),
      b_(std::move(b)),
      grouping_(read_grouping(a_, form, group_list)),
      pairing_(a_, b_->stack, grouping_, form.a.batch_layout) {}

ProductArgs PairedOperands::lower(void* y, DType y_type,
                                  const std::function<void(const Pair&, Product&)>& complete) {
  const Range rest = pairing_.unwritten;
  if (y && !rest.empty()) std::memset(advance(y, y_type, rest.begin), 0, rest.size() * size_of(y_type));
  ProductArgs args;
  args.y_type = y_type;
  for (const Pair& pair : pairing_.pairs) {
    Product product;
    product.term = {a_.matrix(pair.a_index).only_lines(pair.rows), &b_->matrices[pair.b_index]};
    if (along_k())
      product.term = {product.term.a.only_depth(pair.depth),
                      &slices_.emplace_back(product.term.b->only_depth(pair.depth))};
    product.y = y ? advance(y, y_type, pair.y_start) : nullptr;
    product.first_row = pair.rows.begin;
    product.ldy = pairing_.ldy;
    complete(pair, product);
    args.add(product);
  }
  return args;
}

}  // namespace catlass
