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
  Sizes sizes = node ? shape_from(*node, value.name()) : Sizes{};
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

Sizes SymbolicShapes::shape_from(const GraphNode& node, const std::string& name) {
  if (node.is("Reshape")) {
    Sizes target = elements(node.input(1));
    for (size_t axis = 0; target && axis < target->size(); ++axis) {
      if ((*target)[axis].factor <= 0) (*target)[axis] = unknown(name, axis);
    }
    return target;
  }
  if (!is_any(node, {"Transpose", "Unsqueeze", "Cast", "Add", "Mul", "Concat"})) return {};
  Sizes sizes = shape(node.input(0));
  if (!sizes || node.is("Cast")) return sizes;
  const int64_t rank = std::ssize(*sizes);
  if (node.is("Transpose")) {
    const std::optional<Integers> order = node.integers("perm");
    if (!order || std::ssize(*order) != rank || rank == 0 || std::ranges::min(*order) < 0 ||
        std::ranges::max(*order) >= rank)
      return {};
    std::vector<Size> turned;
    for (const int64_t axis : *order) turned.push_back((*sizes)[axis]);
    return turned;
  }
  if (node.is("Unsqueeze")) {
    const std::optional<Integers> axes = numbers(node, 1, "axes");
    if (!axes || axes->size() != 1 || axes->front() < -rank - 1 || axes->front() > rank) return {};
    sizes->insert(sizes->begin() + (axes->front() + rank + 1) % (rank + 1), Size{});
    return sizes;
  }
  // Of the rest, only the rank matters.
  const Sizes other = node.is("Concat") ? sizes : shape(node.input(1));
  if (!other) return {};
  sizes->resize(std::max(sizes->size(), other->size()));
  for (size_t axis = 0; axis < sizes->size(); ++axis) (*sizes)[axis] = unknown(name, axis);
  return sizes;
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
