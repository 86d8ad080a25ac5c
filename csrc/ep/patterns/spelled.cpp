// The rotary embedding and the RMS norm, as torch's exporters write them in plain ops.
#include "ep/patterns/spelled.h"

#include <numeric>

namespace catlass::ep {
namespace {

bool is_last_axis(int64_t axis, const Sizes& shape) {
  return axis == -1 || (shape && axis == std::ssize(*shape) - 1);
}

std::optional<Group> match_rotary(const GraphNode& negation, SymbolicShapes& shapes, bool takes_transpose) {
  const std::optional<SpelledRotary> rotary = find_rotary(negation, shapes);
  if (!rotary) return {};
  Match match(negation);
  for (const GraphNode& node : rotary->nodes) match.add({node});
  GraphValue x = rotary->x;
  Attributes attributes = {{"half", rotary->half}};
  const MaybeNode transpose = made_by(x, "Transpose");
  if (const auto order = order_of(transpose); takes_transpose && order && order->back() == 3) {
    match.add({transpose});
    attributes["x_axes"] = *order;
    x = transpose->input(0);
  }
  return match.finish(rotary->sum, {x, rotary->cos, rotary->sin}, attributes);
}

// x / sqrt(mean(x * x) + epsilon) * weight, perhaps with casts to fp32 and back.
std::optional<Group> match_norm(const GraphNode& mean, SymbolicShapes& shapes) {
  const MaybeNode square = mean.input(0).producer(), sum = used_only_by(mean, "Add"),
                  root = used_only_by(sum, "Sqrt");
  const std::optional<Integers> axes = shapes.numbers(mean, 1, "axes");
  if (!square || !root || !axes || axes->size() != 1 || mean.integer("keepdims", 1) != 1) return {};
  const GraphValue x = square->input(0);
  const bool squares =
      square->is("Pow") ? constant_number(square->input(1)) == 2 : square->is("Mul") && square->input(1) == x;
  const std::optional<float> epsilon = constant_number(other_input(*sum, mean));
  if (!squares || !epsilon || !is_last_axis(axes->front(), shapes.shape(x))) return {};

  MaybeNode unit = used_only_by(root, "Div"), inverse = used_only_by(root, "Reciprocal");
  if (unit && constant_number(unit->input(0)) == 1) inverse = unit;
  if (inverse) unit = used_only_by(inverse, "Mul");
  if (!unit || (inverse ? other_input(*unit, *inverse) : unit->input(0)) != x) return {};
  const MaybeNode narrowed = used_only_by(unit, "Cast"),
                  scaled = used_only_by(narrowed ? narrowed : unit, "Mul");
  const MaybeNode widened = narrowed ? made_by(x, "Cast") : std::nullopt;
  if (!scaled || (narrowed && !widened)) return {};
  const GraphValue weight = other_input(*scaled, narrowed ? *narrowed : *unit);
  const Sizes gains = shapes.shape(weight), rows = shapes.shape(x);
  if (!gains || gains->size() != 1 || gains->back().factor < 2 ||
      (rows && (rows->empty() || rows->back() == Size{1})))
    return {};
  Match match(mean);
  match.add({widened, square, sum, root, inverse, unit, narrowed, scaled});
  return match.finish(*scaled, {widened ? widened->input(0) : x, weight}, {{"epsilon", *epsilon}});
}

}  // namespace

std::optional<Integers> order_of(const MaybeNode& transpose, size_t rank) {
  const std::optional<Integers> order = transpose ? transpose->integers("perm") : std::nullopt;
  Integers axes(rank);
  std::iota(axes.begin(), axes.end(), 0);
  return order && std::ranges::is_permutation(*order, axes) ? order : std::nullopt;
}

std::optional<std::pair<Size, Size>> cut_of(const MaybeNode& slice, SymbolicShapes& shapes) {
  if (!slice || (slice->input(4).handle && shapes.only_element(slice->input(4)) != Size{1})) return {};
  const std::optional<Size> start = shapes.only_element(slice->input(1)),
                            end = shapes.only_element(slice->input(2)),
                            axis = shapes.only_element(slice->input(3));
  if (!start || !end || !axis || !axis->is_number() ||
      !is_last_axis(axis->factor, shapes.shape(slice->input(0))))
    return {};
  return std::pair(*start, *end);
}

std::optional<SpelledRotary> find_rotary(const GraphNode& negation, SymbolicShapes& shapes) {
  const MaybeNode second = made_by(negation.input(0), "Slice"), swapped = used_only_by(negation, "Concat");
  const MaybeNode first = made_by(input_of(swapped, 1), "Slice"), times_sin = used_only_by(swapped, "Mul"),
                  sum = used_only_by(times_sin, "Add");
  const MaybeNode times_cos = sum ? made_by(other_input(*sum, *times_sin), "Mul") : std::nullopt;
  const auto front = cut_of(first, shapes), back = cut_of(second, shapes);
  if (!times_cos || !front || !back || swapped->inputs().size() != 2 || first->handle == second->handle)
    return {};
  const GraphValue x = first->input(0);
  const Sizes shape = shapes.shape(x);
  if (!shape || shape->size() != 4 || second->input(0) != x ||
      !is_last_axis(swapped->integer("axis", 0), shape))
    return {};
  // Where only the half is known, a run checks the size.
  const Size &half = front->second, &size = shape->back();
  const bool is_half = half == size.divided(2) || (half.is_number() && half.factor > 0 && !size.is_number());
  const bool reaches_end = back->second == size ||
                           (back->second.is_number() && back->second.factor >= INT32_MAX) ||
                           back->second == half.times({2});
  const bool x_comes_first = times_cos->input(0) == x;
  if (front->first != Size{0} || back->first != half || !is_half || !reaches_end ||
      (!x_comes_first && times_cos->input(1) != x))
    return {};
  const GraphValue cos = times_cos->input(x_comes_first), sin = other_input(*times_sin, *swapped);
  for (const GraphValue& table : {cos, sin}) {
    const Sizes sizes = shapes.shape(table);
    if (sizes && (sizes->empty() || sizes->size() > 4 || sizes->back() == Size{1})) return {};
  }
  return SpelledRotary{x,    cos,
                       sin,  half.is_number() ? half.factor : 0,
                       *sum, {negation, *first, *second, *swapped, *times_sin, *times_cos, *sum}};
}

std::optional<Group> match_spelled(const GraphNode& node, SymbolicShapes& shapes) {
  if (node.is("Softmax")) return match_attention(node, shapes);
  if (node.is("ReduceMean")) return match_norm(node, shapes);
  if (!node.is("Neg")) return {};
  const std::optional<Group> with_transpose = match_rotary(node, shapes, true);
  return with_transpose ? with_transpose : match_rotary(node, shapes, false);
}

}  // namespace catlass::ep
