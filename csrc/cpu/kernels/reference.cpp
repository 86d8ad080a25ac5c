#include "cpu/kernels/reference.h"

#include <cmath>
#include <numeric>

#include "core/scalar.h"
#include "cpu/block/kv_cache.h"
#include "cpu/block/rounded_cache.h"
#include "formats/rotated.h"

namespace catlass {
namespace {

struct Unpacked final : PackedWeight {
  explicit Unpacked(const WeightView& view) : PackedWeight(view.n, view.k), view(view) {}
  int64_t bytes() const override { return 0; }

  const WeightView view;
};

const WeightView& view_of(const PackedWeight& weight) { return static_cast<const Unpacked&>(weight).view; }

template <class Family>
struct KeepsWeights : Family {
  WeightPtr pack(const WeightView& weight, Lifetime) const override {
    return std::make_shared<Unpacked>(weight);
  }
};

double element(const Tensor& tensor, int64_t index) {
  return tensor ? read_float(tensor.data, tensor.dtype, index) : 0.0;
}

int64_t depth_of(const WeightView& view) { return view.rotated() ? round_up(view.k, kRotation) : view.k; }

void round_in_groups(std::span<double> row, int64_t group) {
  for (int64_t first = 0; first < std::ssize(row); first += group) {
    const std::span run = row.subspan(first, std::min(group, std::ssize(row) - first));
    float largest = 0;
    for (const double value : run) largest = std::max(largest, std::abs(static_cast<float>(value)));
    const float ratio = largest >= 1e-36f ? 127 / largest : 0;
    for (double& value : run)
      value =
          std::nearbyint(static_cast<float>(value) * ratio) * static_cast<double>(ratio > 0 ? 1 / ratio : 0);
  }
}

// X as the product with a weight sees it: perhaps rotated, and rounded in groups of `group` unless that is 0.
std::vector<double> read_rows(const Rows& x, const WeightView& view, int64_t group) {
  const int64_t k = depth_of(view);
  std::vector<double> values(x.count() * k);
  for (size_t i = 0; i < values.size(); ++i)
    values[i] = static_cast<int64_t>(i % k) < x.width() ? read_float(x.at(i / k), x.tensor.dtype, i % k) : 0;
  if (view.rotated() && group > 0) {
    // The codes are defined by a rotation in fp32.
    std::vector<float> floats(values.begin(), values.end());
    rotate_plainly(floats.data(), std::ssize(floats));
    values.assign(floats.begin(), floats.end());
  } else if (view.rotated()) {
    rotate_plainly(values.data(), std::ssize(values));
  }
  for (int64_t row = 0; group > 0 && row < x.count(); ++row)
    round_in_groups({values.data() + row * k, static_cast<size_t>(k)}, group);
  return values;
}

double gated(const LinearArgs& args, double gate, double up) {
  if (!args.clamped) return activate_exactly(args.activation, gate) * up;
  const double limit = args.clamped->limit, capped = gate > limit ? limit : gate;
  return capped / (1 + std::exp(-args.clamped->alpha * capped)) *
         (std::clamp(up, -limit, limit) + args.clamped->beta);
}

struct Linear final : KeepsWeights<LinearKernel> {
  void run(const LinearArgs& args, const Executor&) const override {
    const int64_t rows = args.rows().count();
    std::vector<double> z;  // [column][row]
    for (size_t part = 0; part < args.parts.size(); ++part) {
      const WeightView& view = view_of(*args.parts[part]);
      const int64_t term_stride = round_up(view.n, 16);
      std::vector<float> term(rows * term_stride);
      if (args.term) args.term->add(part, {0, rows}, {0, view.n}, term.data(), term_stride);
      const int64_t k = depth_of(view);
      const bool rounds = rounds_activations(args.compute, view.format);
      const bool by_token = view.rotated() || args.compute == Compute::kInt8Token;
      auto x = read_rows(args.rows(), view, !rounds ? 0 : by_token ? k : view.activation_group());
      if (args.compute == Compute::kBf16) {
        for (double& value : x) value = widen_bf16(narrow_bf16(static_cast<float>(value)));
      }
      std::vector<double> weights(k);
      for (int64_t column = 0; column < view.n; ++column) {
        for (int64_t i = 0; i < k; ++i) weights[i] = view.at(column, i);
        const double bias = element(args.bias, std::ssize(z) / rows);
        for (int64_t row = 0; row < rows; ++row) {
          const double sum = std::transform_reduce(weights.begin(), weights.end(), x.begin() + row * k, 0.0);
          z.push_back(args.alpha * (sum + term[row * term_stride + column]) + bias);
        }
      }
    }
    if (args.part_outputs.empty())
      return store(args, z.data(), std::ssize(z) / rows / (args.gated ? 2 : 1), args.y);
    const double* first = z.data();
    for (size_t part = 0; part < args.parts.size(); ++part) {
      store(args, first, args.parts[part]->n, args.part_outputs[part]);
      first += args.parts[part]->n * rows;
    }
  }

  static void store(const LinearArgs& args, const double* z, int64_t width, void* output) {
    const int64_t rows = args.rows().count();
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t first = (args.y_rows.empty() ? row : args.y_rows[row]) * width;
      for (int64_t column = 0; column < width; ++column) {
        const double up = args.gated ? z[(width + column) * rows + row] : 1.0;
        const double y = gated(args, z[column * rows + row], up) + element(args.residual, first + column);
        write_float(output, args.x.dtype, first + column, static_cast<float>(y));
      }
    }
  }
};

void round_to_fp16(std::vector<float>& row) {
  for (float& element : row) element = widen_fp16(narrow_fp16(element));
}

// One query's scores for `keys`; those that it cannot see are masked.
std::vector<double> scores_of(const AttentionArgs& args, int64_t batch, int64_t head, int64_t token,
                              Range keys, ScoreStage stage, bool in_fp16 = false) {
  const Sequence& sequence = args.sequences[batch];
  const Range visible = sequence.visible[token];
  std::vector<float> stored(args.head_size);
  cpu::load_rotated(args, args.q, batch, head, token, cpu::kPortableTiles, stored.data());
  if (in_fp16) round_to_fp16(stored);
  std::vector<double> query(stored.begin(), stored.end());
  for (double& element : query) element *= args.scale_of(batch, token);
  if (args.rounds) round_in_groups(query, kCacheBlock);
  const auto bias = [&](int64_t key) -> double {
    if (key < visible.begin || key >= visible.end) return -INFINITY;
    if (args.mask.dtype == DType::kNone) return 0;
    const void* mask = args.mask.at(batch, head, token);
    if (args.mask.dtype != DType::kBool) return read_float(mask, args.mask.dtype, key);
    return static_cast<const uint8_t*>(mask)[key] ? 0 : -INFINITY;
  };
  std::vector<double> scores;
  double largest = -1e300, total = 0;
  for (int64_t key = keys.begin; key < keys.end; ++key) {
    cpu::load_key(args, batch, head / (args.q_heads / args.kv_heads), sequence.slot(key, token),
                  cpu::kPortableTiles, stored.data());
    if (in_fp16) round_to_fp16(stored);
    double score = 0;
    for (int64_t d = 0; d < args.head_size; ++d) score += query[d] * stored[d];
    if (stage >= ScoreStage::kCapped && args.softcap > 0)
      score = args.softcap * std::tanh(score / args.softcap);
    if (stage >= ScoreStage::kMasked) score += bias(key);
    scores.push_back(score);
    largest = std::max(largest, score);
  }
  if (stage < ScoreStage::kWeights) return scores;
  if (args.sinks) total = std::exp(args.sinks[head] - largest);
  for (double& score : scores) total += score = std::exp(score - largest);
  for (double& score : scores) score = total == 0 ? 0 : score / total;
  return scores;
}

template <class Work>
void for_each_query(const AttentionArgs& args, Work work) {
  for (int64_t batch = 0; batch < std::ssize(args.sequences); ++batch) {
    for (int64_t head = 0; head < args.q_heads; ++head) {
      for (int64_t token = 0; token < std::ssize(args.sequences[batch].visible); ++token)
        work(batch, head, token);
    }
  }
}

void write_row(const Heads& to, int64_t batch, int64_t head, int64_t token, const std::vector<double>& row) {
  for (size_t i = 0; i < row.size(); ++i)
    write_float(to.at(batch, head, token), to.dtype, i, static_cast<float>(row[i]));
}

// What RoughExp2 gives for a power whose true value is `exact`, over that value.
double roughness(double exact) {
  using Fit = cpu::RoughExp2;
  if (!(exact > 0)) return 1;
  const double rest = std::remainder(std::log2(exact), 1);
  return Fit::kFactor * (((rest + Fit::kSquare) * rest + Fit::kLinear) * rest + Fit::kConstant) /
         std::exp2(rest);
}

// Adds the weighted values of some keys of one block, with the weights rounded as Int8Attention says. Returns
// how much RoughExp2 adds to the sum of the weights.
double add_rounded(const AttentionArgs& args, int64_t batch, int64_t kv_head, int64_t token, Range keys,
                   const double* weights, std::vector<double>& sums) {
  const auto codes = [&](int64_t key) {
    return static_cast<const int8_t*>(args.v.at(batch, kv_head, args.sequences[batch].slot(key, token)));
  };
  const auto scaled = [&](int64_t key, int64_t d) {
    return weights[key - keys.begin] * widen_cache_scale(codes(key)[args.value_size + d / kCacheBlock]);
  };
  std::vector<double> tops(keys.size(), 1e-300);
  for (int64_t key = keys.begin; key < keys.end; ++key) {
    for (int64_t d = 0; d < args.value_size; d += kCacheBlock)
      tops[key - keys.begin] = std::max(tops[key - keys.begin], scaled(key, d));
  }
  const double top = std::ranges::max(tops);
  const double step = top / cpu::kTopWeight;
  double excess = 0;
  for (int64_t key = keys.begin; key < keys.end; ++key) {
    const double factor = roughness(tops[key - keys.begin] / top);
    excess += (factor - 1) * weights[key - keys.begin];
    for (int64_t d = 0; d < args.value_size; ++d)
      sums[d] += std::nearbyint(factor * scaled(key, d) / step) * step * codes(key)[d];
  }
  return excess;
}

struct Attention final : AttentionKernel {
  explicit Attention(const Options& options) : in_fp16(options.fp16_attention) {}

  const bool in_fp16;  // lets `compare` tell what rounding queries and keys to fp16 costs

  void run(const AttentionArgs& args, const Executor& executor) const override {
    if (!cpu::RoundedCache::pays(args)) return attend(args, executor);
    const cpu::RoundedCache cache(args, cpu::kPortableTiles, executor);
    for (const AttentionArgs& part : cache.parts) attend(part, executor);
  }

  void attend(const AttentionArgs& args, const Executor& executor) const {
    cpu::append_to_cache(args, cpu::kPortableTiles, executor);
    if (args.only_appends()) return;
    for_each_query(args, [&](int64_t batch, int64_t head, int64_t token) {
      const Sequence& sequence = args.sequences[batch];
      const Range keys = sequence.visible[token];
      const std::vector<double> weights =
          scores_of(args, batch, head, token, keys, ScoreStage::kWeights, in_fp16);
      std::vector<double> values(args.value_size);
      std::vector<float> stored(args.value_size);
      const int64_t kv_head = head / (args.q_heads / args.kv_heads);
      double total = 1;
      for (int64_t first = 0; args.rounds && first < keys.end; first += cpu::kKeyBlock) {
        if (const Range part = keys.intersect({first, first + cpu::kKeyBlock}); !part.empty())
          total += add_rounded(args, batch, kv_head, token, part, weights.data() + (part.begin - keys.begin),
                               values);
      }
      for (double& value : values) value /= total;
      for (int64_t d = 0; args.value_centres && !keys.empty() && d < args.value_size; ++d)
        values[d] += args.value_centres[(batch * args.kv_heads + kv_head) * args.value_size + d];
      for (int64_t key = keys.begin; !args.rounds && key < keys.end; ++key) {
        cpu::load_value(args, batch, kv_head, sequence.slot(key, token), cpu::kPortableTiles, stored.data());
        for (int64_t d = 0; d < args.value_size; ++d) values[d] += weights[key - keys.begin] * stored[d];
      }
      write_row(args.y, batch, head, token, values);
    });
    write_scores(args);
  }
};

struct Norm final : NormKernel {
  void run(const NormArgs& args, const Executor&) const override {
    const int64_t width = args.width();
    std::vector<double> sums(width);
    for (int64_t row = 0, first = 0; first < args.x.shape.count(); ++row, first += width) {
      for (int64_t i = 0; i < width; ++i) {
        sums[i] = element(args.x, first + i) +
                  element(args.residual, (first + i) % args.residual.shape.count()) +
                  element(args.input_bias, i);
        if (args.sum) write_float(args.sum, args.x.dtype, first + i, static_cast<float>(sums[i]));
      }
      const double mean = args.centered ? std::accumulate(sums.begin(), sums.end(), 0.0) / width : 0.0;
      double squares = 0;
      for (const double sum : sums) squares += (sum - mean) * (sum - mean);
      const double factor = 1 / std::sqrt(squares / width + args.epsilon);
      if (args.mean) args.mean[row] = static_cast<float>(mean);
      if (args.inverse_deviation) args.inverse_deviation[row] = static_cast<float>(factor);
      for (int64_t i = 0; i < width; ++i) {
        write_float(
            args.y, args.x.dtype, first + i,
            static_cast<float>((sums[i] - mean) * factor * element(args.weight, i) + element(args.bias, i)));
      }
    }
  }

  void run(const HeadNormArgs& args, const Executor& executor) const override {
    std::copy_n(args.row(0), args.x.shape.count(), args.y);
    NormArgs one;
    one.epsilon = args.epsilon;
    for (int64_t row = 0; row < args.x.shape.rows(); ++row) {
      for (int64_t first = 0; first < args.weight.shape.count(); first += args.size()) {
        one.x = {DType::kFloat32, {args.size()}, args.row(row) + args.start + first};
        one.weight = {DType::kFloat32, {args.size()}, args.gains() + first};
        one.y = args.y + row * args.x.shape[-1] + args.start + first;
        run(one, executor);
      }
    }
  }
};

struct Embedding final : KeepsWeights<EmbeddingKernel> {
  void run(const EmbeddingArgs& args, const Executor&) const override {
    const WeightView& table = view_of(*args.table);
    std::vector<double> row(depth_of(table));
    for (int64_t position = 0; position < args.ids.shape.count(); ++position) {
      for (int64_t i = 0; i < std::ssize(row); ++i) row[i] = table.at(args.row(position), i);
      if (table.rotated()) rotate_plainly(row.data(), std::ssize(row));
      for (int64_t i = 0; i < table.k; ++i)
        write_float(args.y, args.y_type, position * table.k + i, static_cast<float>(row[i]));
    }
  }
};

}  // namespace

double activate_exactly(Activation activation, double x, double slope) {
  switch (activation) {
    case Activation::kRelu:
      return x < 0 ? 0 : x;
    case Activation::kSilu:
      return x / (1 + std::exp(-x));
    case Activation::kGelu:
      return x / 2 * (1 + std::tanh(0.7978845608028654 * (x + 0.044715 * x * x * x)));
    case Activation::kGeluErf:
      return x / 2 * std::erfc(-x / std::sqrt(2.0));
    case Activation::kLeakyRelu:
      return x < 0 ? slope * x : x;
    case Activation::kSigmoid:
      return 1 / (1 + std::exp(-x));
    case Activation::kTanh:
      return std::tanh(x);
    default:
      return x;
  }
}

void write_scores(const AttentionArgs& args) {
  if (!args.scores) return;
  for_each_query(args, [&](int64_t batch, int64_t head, int64_t token) {
    write_row(args.scores->to, batch, head, token,
              scores_of(args, batch, head, token, {0, args.scores->keys}, args.scores->stage));
  });
}

void reference_gate(const GateArgs& args, const Executor&) {
  for (int64_t i = 0; i < args.rows * args.columns; ++i) {
    const int64_t place = i / args.columns * args.stride + i % args.columns;
    const double gate = activate_exactly(args.activation, read_float(args.gate, args.type, place));
    write_float(args.y, args.y_type, i, static_cast<float>(gate * read_float(args.up, args.type, place)));
  }
}

std::unique_ptr<LinearKernel> make_reference_linear(const Options&) { return std::make_unique<Linear>(); }
std::unique_ptr<AttentionKernel> make_reference_attention(const Options& options) {
  return std::make_unique<Attention>(options);
}
std::unique_ptr<NormKernel> make_reference_norm(const Options&) { return std::make_unique<Norm>(); }
std::unique_ptr<EmbeddingKernel> make_reference_embedding(const Options&) {
  return std::make_unique<Embedding>();
}

}  // namespace catlass
