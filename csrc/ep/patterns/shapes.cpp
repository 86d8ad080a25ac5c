#include "ep/patterns/shapes.h"

#include "core/scalar.h"

namespace catlass::ep {
namespace {

// Arithmetic on shapes is shallow. This keeps a hostile graph from overflowing the stack.
constexpr int kMaxDepth = 48;
constexpr int64_t kMaxElements = 2 * Shape::kMaxRank;

Size unknown(const std::string& name, size_t index) { return {1, {concat(name, ':', index)}}; }

// Nothing is equal to it but itself.
Size opaque(const char* operation, const Size& a, const Size& b) {
  const std::string text = concat(a.factor, join(a.unknowns), operation, b.factor, join(b.unknowns));
  return {1, {concat(operation, std::hash<std::string>()(text))}};
}

bool is_any(const GraphNode& node, std::initializer_list<const char*> types) {
  return std::ranges::any_of(types, [&](const char* type) { return node.is(type); });
}

// The sizes are matched from the last axis on.
std::vector<Size> broadcast(std::vector<Size> a, std::vector<Size> b, const std::string& name) {
  if (a.size() < b.size()) std::swap(a, b);
  b.insert(b.begin(), a.size() - b.size(), Size{1});
  for (size_t axis = 0; axis < a.size(); ++axis) {
    if (b[axis] == Size{1} || b[axis] == a[axis]) continue;
    // Beside a number other than 1, an unknown size can only be that number or 1.
    if (a[axis] == Size{1} || b[axis].is_number()) {
      a[axis] = b[axis];
    } else if (!a[axis].is_number()) {
      a[axis] = unknown(name, axis);
    }
  }
  return a;
}

Size product_of(const std::vector<Size>& sizes) {
  Size product;
  for (const Size& size : sizes) product = product.times(size);
  return product;
}

}  // namespace

Size Size::times(const Size& other) const {
  Size product = {0, unknowns};
  if (__builtin_mul_overflow(factor, other.factor, &product.factor) ||
      unknowns.size() + other.unknowns.size() > Shape::kMaxRank)
    return opaque("*", *this, other);
  product.unknowns.insert(product.unknowns.end(), other.unknowns.begin(), other.unknowns.end());
  std::ranges::sort(product.unknowns);
  return product;
}

Size Size::divided(int64_t divisor) const {
  return is_number() || factor % divisor == 0 ? Size{factor / divisor, unknowns}
                                              : opaque("/", *this, {divisor});
}

std::optional<Size> Size::over(const Size& divisor) const {
  if (divisor.factor <= 0 || factor % divisor.factor != 0 ||
      !std::ranges::includes(unknowns, divisor.unknowns))
    return {};
  Size quotient = {factor / divisor.factor};
  std::ranges::set_difference(unknowns, divisor.unknowns, std::back_inserter(quotient.unknowns));
  return quotient;
}

Sizes SymbolicShapes::remembered(std::map<std::string, Sizes>& known, const GraphValue& value,
                                 Sizes (SymbolicShapes::*find)(const GraphValue&)) {
  if (!value.handle || depth_ == kMaxDepth) return {};
  const std::string name = value.name();
  if (!known.contains(name)) {
    ++depth_;
    known[name] = (this->*find)(value);
    --depth_;
  }
  return known[name];
}

Sizes SymbolicShapes::shape(const GraphValue& value) {
  return remembered(shapes_, value, &SymbolicShapes::find_shape);
}

Sizes SymbolicShapes::elements(const GraphValue& value) {
  return remembered(elements_, value, &SymbolicShapes::find_elements);
}

std::optional<Size> SymbolicShapes::only_element(const GraphValue& value) {
  const Sizes all = elements(value);
  return all && all->size() == 1 ? std::optional(all->front()) : std::nullopt;
}

std::optional<Integers> SymbolicShapes::numbers(const GraphNode& node, size_t input, const char* attribute) {
  if (!node.input(input).handle) return node.integers(attribute);
  const Sizes given = elements(node.input(input));
  if (!given || !std::ranges::all_of(*given, &Size::is_number)) return {};
  Integers plain;
  for (const Size& size : *given) plain.push_back(size.factor);
  return plain;
}

Sizes SymbolicShapes::find_shape(const GraphValue& value) {
  const StaticInput declared = value.declared();
  const std::optional<GraphNode> node = value.producer();
  Sizes sizes = node ? shape_from(*node, value) : Sizes{};
  if (!declared.has_shape) return sizes;
  const bool is_traced = sizes && std::ssize(*sizes) == declared.shape.rank();
  if (!is_traced) sizes.emplace(declared.shape.rank());
  for (int axis = 0; axis < declared.shape.rank(); ++axis) {
    if (declared.shape[axis] >= 0) {
      (*sizes)[axis] = {declared.shape[axis]};
    } else if (!is_traced) {
      (*sizes)[axis] = unknown(value.name(), axis);
    }
  }
  return sizes;
}

Sizes SymbolicShapes::reshaped(const GraphNode& reshape, const Sizes& input) {
  Sizes sizes = elements(reshape.input(1));
  if (!sizes) return {};
  const std::string name = reshape.output().name();
  for (size_t axis = 0; axis < sizes->size(); ++axis) {
    Size& size = (*sizes)[axis];
    const bool copies = size == Size{0} && input && axis < input->size() && !reshape.integer("allowzero", 0);
    if (copies) size = (*input)[axis];
    if (size.factor <= 0 && size != Size{-1}) size = unknown(name, axis);
  }
  for (size_t axis = 0; axis < sizes->size(); ++axis) {
    Size& size = (*sizes)[axis];
    if (size != Size{-1}) continue;
    size = {1};
    const std::optional<Size> rest = input ? product_of(*input).over(product_of(*sizes)) : std::nullopt;
    size = rest.value_or(unknown(name, axis));
  }
  return sizes;
}

Sizes SymbolicShapes::product_shape(const GraphNode& node, const std::string& name) {
  const Sizes a = shape(node.input(0));
  const Sizes b = shape(node.input(1));
  if (!a || !b || a->size() < 2 || b->size() < 2) return {};
  std::vector<Size> sizes = broadcast({a->begin(), a->end() - 2}, {b->begin(), b->end() - 2}, name);
  sizes.push_back(a->end()[-2]);
  sizes.push_back(b->back());
  return sizes;
}

// For the ops that change, add or remove one axis of an input that has these sizes.
Sizes SymbolicShapes::shape_along_axis(const GraphNode& node, const GraphValue& output,
                                       std::vector<Size> sizes) {
  const std::optional<Integers> axes = is_any(node, {"Squeeze", "Unsqueeze"}) ? numbers(node, 1, "axes")
                                       : node.is("Slice") ? numbers(node, 3, "axes")
                                                          : Integers{node.integer("axis", 0)};
  const int64_t rank = std::ssize(sizes) + (node.is("Unsqueeze") ? 1 : 0);
  if (!axes || axes->size() != 1 || axes->front() < -rank || axes->front() >= rank) return {};
  const int64_t axis = (axes->front() + rank) % rank;
  if (node.is("Gather") && shape(node.input(1)) != std::vector<Size>{}) return {};
  if (node.is("Unsqueeze")) {
    sizes.insert(sizes.begin() + axis, Size{1});
  } else if (is_any(node, {"Squeeze", "Gather"})) {
    sizes.erase(sizes.begin() + axis);
  } else {
    sizes[axis] = unknown(output.name(), axis);
  }
  return sizes;
}

Sizes SymbolicShapes::shape_from(const GraphNode& node, const GraphValue& output) {
  if (output != node.output() && !node.is("Split")) return {};
  if (node.is("Reshape")) return reshaped(node, shape(node.input(0)));
  if (is_any(node, {"MatMul", "MatMulInteger"})) return product_shape(node, output.name());
  if (is_any(node, {"Cast", "Neg", "Cos", "Sin", "LayerNormalization", "DynamicQuantizeLinear",
                    "QuantizeLinear", "DequantizeLinear"}))
    return shape(node.input(0));
  const bool changes_one_axis = is_any(node, {"Unsqueeze", "Squeeze", "Gather", "Slice", "Split", "Concat"});
  if (!changes_one_axis && !is_any(node, {"Transpose", "Add", "Mul"})) return {};
  const Sizes sizes = shape(node.input(0));
  if (!sizes) return {};
  if (changes_one_axis) return shape_along_axis(node, output, *sizes);
  if (!node.is("Transpose")) {
    const Sizes other = shape(node.input(1));
    return other ? broadcast(*sizes, *other, output.name()) : Sizes{};
  }
  const int64_t rank = std::ssize(*sizes);
  const std::optional<Integers> order = node.integers("perm");
  if (!order || std::ssize(*order) != rank || rank == 0 || std::ranges::min(*order) < 0 ||
      std::ranges::max(*order) >= rank)
    return {};
  std::vector<Size> turned;
  for (const int64_t axis : *order) turned.push_back((*sizes)[axis]);
  return turned;
}

Sizes SymbolicShapes::find_elements(const GraphValue& value) {
  std::vector<Size> found;
  if (value.is_constant()) {
    const StaticInput declared = value.declared();
    if (declared.dtype != DType::kInt64 || declared.shape.rank() > 1 || declared.shape.count() > kMaxElements)
      return {};
    const StaticInput constant = value.read();
    for (int64_t i = 0; i < constant.shape.count(); ++i)
      found.push_back({read_index(constant.data, constant.dtype, i)});
    return found;
  }
  const std::optional<GraphNode> node = value.producer();
  if (!node) return {};
  if (is_any(*node, {"Shape", "Gather", "Slice"})) return part_of(*node);
  if (is_any(*node, {"Add", "Mul", "Div", "Equal", "Where"})) return elementwise(*node);
  if (is_any(*node, {"Unsqueeze", "Squeeze", "Reshape"}) ||
      (node->is("Cast") && value.declared().dtype == DType::kInt64))
    return value.declared().shape.rank() > 1 ? Sizes{} : elements(node->input(0));
  if (!node->is("Concat")) return {};
  for (const GraphValue& input : node->inputs()) {
    const Sizes values = elements(input);
    if (!values || std::ssize(found) > kMaxElements) return {};
    found.insert(found.end(), values->begin(), values->end());
  }
  return found;
}

Sizes SymbolicShapes::part_of(const GraphNode& node) {
  const Sizes all = node.is("Shape") ? shape(node.input(0)) : elements(node.input(0));
  if (!all) return {};
  const int64_t count = std::ssize(*all);
  const auto place = [&](int64_t given) {
    return std::clamp<int64_t>(given < 0 ? given + count : given, 0, count);
  };
  const std::optional<Integers> first =
      node.is("Shape") ? Integers{node.integer("start", 0)} : numbers(node, 1, "starts");
  if (!first) return {};
  if (node.is("Gather")) {
    std::vector<Size> chosen;
    for (const int64_t index : *first) {
      if (index < -count || index >= count) return {};
      chosen.push_back((*all)[place(index)]);
    }
    return chosen;
  }
  const std::optional<Integers> end =
      node.is("Shape") ? Integers{node.integer("end", count)} : numbers(node, 2, "ends");
  if (!end || first->size() != 1 || end->size() != 1 ||
      (node.input(4).handle && only_element(node.input(4)) != Size{1}))
    return {};
  const int64_t from = place(first->front());
  return std::vector(all->begin() + from, all->begin() + std::max(from, place(end->front())));
}

Sizes SymbolicShapes::elementwise(const GraphNode& node) {
  std::vector<std::vector<Size>> operands;
  for (const GraphValue& input : node.inputs()) {
    const Sizes values = elements(input);
    if (!values || values->size() != (operands.empty() ? values->size() : operands[0].size())) return {};
    operands.push_back(*values);
  }
  std::vector<Size> results;
  for (size_t i = 0; operands.size() >= 2 && i < operands[0].size(); ++i) {
    const Size &a = operands[0][i], &b = operands[1][i];
    if (node.is("Mul")) {
      results.push_back(a.times(b));
    } else if (int64_t sum; node.is("Add") && a.is_number() && b.is_number() &&
                            !__builtin_add_overflow(a.factor, b.factor, &sum)) {
      results.push_back({sum});
    } else if (node.is("Div") && b.is_number() && b.factor > 0) {
      results.push_back(a.divided(b.factor));
    } else if (node.is("Equal") && b.is_number() && (a.is_number() || (a.factor > 0 && b.factor < 0))) {
      results.push_back({a == b});
    } else if (node.is("Where") && a.is_number()) {
      results.push_back(a.factor ? b : operands.back()[i]);
    } else {
      return {};
    }
  }
  return results;
}

}  // namespace catlass::ep
