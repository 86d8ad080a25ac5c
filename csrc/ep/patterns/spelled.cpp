// Attention, the rotary embedding and the RMS norm, as torch's exporters write them in plain ops.
#include <cmath>

#include "ep/patterns/match.h"
#include "ep/patterns/shapes.h"

namespace catlass::ep {
namespace {

const Integers kInOrder = {0, 1, 2, 3};

bool is_last_axis(int64_t axis, const Sizes& shape) {
  return axis == -1 || (shape && axis == std::ssize(*shape) - 1);
}

std::optional<Integers> order_of(const MaybeNode& transpose) {
  const std::optional<Integers> order = transpose ? transpose->integers("perm") : std::nullopt;
  return order && std::ranges::is_permutation(*order, kInOrder) ? order : std::nullopt;
}

// The start and the end of a Slice that cuts only the last axis.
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

// x * cos + concat(-second half of x, first half) * sin
std::optional<Group> match_rotary(const GraphNode& negation, SymbolicShapes& shapes, bool takes_transpose) {
  const MaybeNode second = made_by(negation.input(0), "Slice"), swapped = used_only_by(negation, "Concat");
  const MaybeNode first = made_by(input_of(swapped, 1), "Slice"), times_sin = used_only_by(swapped, "Mul"),
                  sum = used_only_by(times_sin, "Add");
  const MaybeNode times_cos = sum ? made_by(other_input(*sum, *times_sin), "Mul") : std::nullopt;
  const auto front = cut_of(first, shapes), back = cut_of(second, shapes);
  if (!times_cos || !front || !back || swapped->inputs().size() != 2 || first->handle == second->handle)
    return {};
  GraphValue x = first->input(0);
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

  Match match(negation);
  match.add({first, second, swapped, times_sin, times_cos, sum});
  Attributes attributes = {{"half", half.is_number() ? half.factor : 0}};
  const MaybeNode transpose = made_by(x, "Transpose");
  if (const auto order = order_of(transpose); takes_transpose && order && order->back() == 3) {
    match.add({transpose});
    attributes["x_axes"] = *order;
    x = transpose->input(0);
  }
  return match.finish(*sum, {x, cos, sin}, attributes);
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

// softmax(q @ k * scale + mask) @ v
class AttentionMatch {
 public:
  // A thorough match also takes in the nodes that arrange the operands, which others may need too.
  AttentionMatch(const GraphNode& softmax, SymbolicShapes& shapes, bool is_thorough)
      : softmax_(softmax),
        shapes_(shapes),
        is_thorough_(is_thorough),
        match_(softmax),
        mask_{softmax.api, nullptr} {}

  std::optional<Group> find() {
    const MaybeNode scores = find_scores(), weighted = find_weighted();
    if (!scores || !weighted) return {};
    const Operand q = trace(scores->input(0), kInOrder, true),
                  k = trace(scores->input(1), {0, 1, 3, 2}, true),
                  v = trace(weighted->input(1), kInOrder, false);
    for (const Operand* operand : {&q, &k, &v}) {
      const Sizes shape = shapes_.shape(operand->value);
      if (!shape || shape->size() != 4 || operand->axes[3] != 3) return {};
    }
    const int64_t axis = softmax_.integer("axis", softmax_.since_version() >= 13 ? -1 : 1);
    if ((axis != -1 && axis != 3) || q.repeats != 1 || k.repeats != v.repeats ||
        !trace_mask(scores->input(1)))
      return {};
    Attributes attributes = {{"q_axes", q.axes},     {"k_axes", k.axes}, {"v_axes", v.axes},
                             {"repeats", k.repeats}, {"scale", scale_},  {"cuts_mask", int64_t{cuts_mask_}}};
    MaybeNode last = used_only_by(weighted, "Transpose");
    if (const Integers by_token = {0, 2, 1, 3}; order_of(last) == by_token) {
      attributes["y_axes"] = by_token;
    } else {
      last = weighted;
    }
    match_.add({scores, weighted, last});
    std::vector<GraphValue> inputs = {q.value, k.value, v.value, mask_};
    inputs.insert(inputs.end(), factors_.begin(), factors_.end());
    return match_.finish(*last, inputs, attributes);
  }

 private:
  struct Operand {
    GraphValue value;
    Integers axes;  // the stored axis of batch, heads, tokens and size
    int64_t repeats = 1;
  };

  // Goes past a product with one number, if `value` is one.
  bool skip_factor(GraphValue& value) {
    const MaybeNode node = value.producer();
    if (!node || !(node->is("Mul") || node->is("Div"))) return false;
    for (size_t side = node->is("Div"); side < 2; ++side) {
      const GraphValue factor = node->input(side);
      const Sizes shape = shapes_.shape(factor);
      if (const std::optional<float> number = constant_number(factor)) {
        scale_ *= node->is("Div") ? 1 / *number : *number;
      } else if (node->is("Mul") && factors_.size() < 2 && shape &&
                 (shape->empty() || *shape == std::vector{Size{1}})) {
        factors_.push_back(factor);
      } else {
        continue;
      }
      match_.add({node});
      value = node->input(1 - side);
      return true;
    }
    return false;
  }

  void skip_cast(GraphValue& value) {
    if (const MaybeNode cast = made_by(value, "Cast"); cast && is_float(cast->input(0).declared().dtype)) {
      match_.add({cast});
      value = cast->input(0);
    }
  }

  MaybeNode find_scores() {
    GraphValue value = softmax_.input(0);
    skip_cast(value);
    if (const MaybeNode sum = made_by(value, "Add")) {
      const auto is_scores = [](const GraphValue& term) {
        const MaybeNode node = term.producer();
        return made_by(term, "MatMul") || (node && !node->is("Where") && made_by(node->input(0), "MatMul"));
      };
      const size_t side = !is_scores(sum->input(0));
      match_.add({sum});
      mask_ = sum->input(1 - side);
      value = sum->input(side);
    }
    skip_factor(value);
    return made_by(value, "MatMul");
  }

  MaybeNode find_weighted() {
    MaybeNode weights = softmax_;
    // Where(IsNaN(w), 0, w) gives zeros to a query that sees no key, as our kernels do.
    for (const GraphNode& user : softmax_.output().users()) {
      const MaybeNode guard = user.is("IsNaN") ? used_only_by(user, "Where") : std::nullopt;
      if (!guard || constant_number(guard->input(1)) != 0 || guard->input(2) != softmax_.output()) continue;
      match_.add({user, guard});
      weights = guard;
    }
    while (const MaybeNode cast = used_only_by(weights, "Cast")) {
      if (!is_float(cast->output().declared().dtype)) return {};
      match_.add({weights = cast});
    }
    const MaybeNode product = used_only_by(weights, "MatMul");
    return product && product->input(0) == weights->output() ? product : std::nullopt;
  }

  Operand trace(const GraphValue& value, const Integers& axes, bool may_be_scaled) {
    Operand operand = {value, axes};
    while (is_thorough_ || operand.axes[3] != 3) {
      const MaybeNode transpose = made_by(operand.value, "Transpose");
      if (const std::optional<Integers> order = order_of(transpose);
          order && (operand.axes[3] != 3 || order->back() == 3)) {
        for (int64_t& axis : operand.axes) axis = (*order)[axis];
        match_.add({transpose});
        operand.value = transpose->input(0);
      } else if (!(may_be_scaled && skip_factor(operand.value)) && !skip_flat_transpose(operand) &&
                 !skip_repeat(operand)) {
        break;
      }
    }
    return operand;
  }

  // Whether a Reshape gives these sizes. One of them may be left to the count of elements.
  bool reshapes_to(const GraphNode& reshape, const std::vector<Size>& sizes) {
    const Sizes target = shapes_.elements(reshape.input(1));
    return target && std::ranges::equal(*target, sizes, [](const Size& given, const Size& size) {
             return given == size || given == Size{-1};
           });
  }

  // The last two axes are swapped, while the first two are merged into one.
  bool skip_flat_transpose(Operand& operand) {
    const MaybeNode back = made_by(operand.value, "Reshape"),
                    transpose = made_by(input_of(back, 0), "Transpose"),
                    flat = made_by(input_of(transpose, 0), "Reshape");
    const Sizes shape = flat ? shapes_.shape(flat->input(0)) : Sizes{};
    if (!shape || shape->size() != 4 || operand.axes != Integers{0, 1, 3, 2} ||
        transpose->integers("perm") != Integers{0, 2, 1})
      return false;
    const std::vector<Size>& size = *shape;
    if (!reshapes_to(*flat, {size[0].times(size[1]), size[2], size[3]}) ||
        !reshapes_to(*back, {size[0], size[1], size[3], size[2]}))
      return false;
    match_.add({back, transpose, flat});
    operand = {flat->input(0), kInOrder, operand.repeats};
    return true;
  }

  // Each head is repeated for the queries that share it.
  bool skip_repeat(Operand& operand) {
    const MaybeNode merge = made_by(operand.value, "Reshape"), expand = made_by(input_of(merge, 0), "Expand"),
                    widen = made_by(input_of(expand, 0), "Unsqueeze");
    if (!widen || operand.axes != kInOrder || operand.repeats != 1 ||
        shapes_.numbers(*widen, 1, "axes") != Integers{2})
      return false;
    const Sizes shape = shapes_.shape(widen->input(0)), target = shapes_.elements(expand->input(1));
    if (!shape || shape->size() != 4 || !target || target->size() != 5) return false;
    const std::vector<Size>& size = *shape;
    const Size& repeats = (*target)[2];
    const auto keeps = [](const Size& given, const Size& old) { return given == old || given == Size{1}; };
    if (!repeats.is_number() || repeats.factor < 1 || repeats.factor > INT32_MAX ||
        !std::ranges::equal(*target, std::array{size[0], size[1], repeats, size[2], size[3]}, keeps) ||
        !reshapes_to(*merge, {size[0], size[1].times(repeats), size[2], size[3]}))
      return false;
    match_.add({merge, expand, widen});
    operand = {widen->input(0), kInOrder, repeats.factor};
    return true;
  }

  // `keys` is the second operand of the scores.
  bool trace_mask(GraphValue keys) {
    if (!mask_.handle) return true;
    const Sizes shape = shapes_.shape(mask_);
    if (shape && (shape->empty() || shape->size() > 4 || shape->back() == Size{1})) return false;
    if (!is_thorough_) return true;
    const MaybeNode choice = made_by(mask_, "Where");
    if (choice && mask_.only_user() && constant_number(choice->input(1)) == 0 &&
        constant_number(choice->input(2)) == -INFINITY) {
      match_.add({choice});
      mask_ = choice->input(0);
    }
    while (const MaybeNode scaled = made_by(keys, "Mul"))
      keys = scaled->input(constant_number(scaled->input(0)) ? 1 : 0);
    const MaybeNode slice = made_by(mask_, "Slice");
    const auto cut = cut_of(slice, shapes_);
    const Sizes sizes = shapes_.shape(keys);
    if (cut && mask_.only_user() && sizes && sizes->size() == 4 &&
        *cut == std::pair(Size{0}, sizes->back())) {
      match_.add({slice});
      mask_ = slice->input(0);
      cuts_mask_ = true;
    }
    return true;
  }

  const GraphNode& softmax_;
  SymbolicShapes& shapes_;
  const bool is_thorough_;
  Match match_;
  GraphValue mask_;
  std::vector<GraphValue> factors_;
  float scale_ = 1;
  bool cuts_mask_ = false;
};

}  // namespace

std::optional<Group> match_spelled(const GraphNode& node, SymbolicShapes& shapes) {
  if (node.is("ReduceMean")) return match_norm(node, shapes);
  for (const bool is_thorough : {true, false}) {
    const std::optional<Group> group = node.is("Softmax") ? AttentionMatch(node, shapes, is_thorough).find()
                                       : node.is("Neg")   ? match_rotary(node, shapes, is_thorough)
                                                          : std::nullopt;
    if (group) return group;
  }
  return {};
}

}  // namespace catlass::ep
