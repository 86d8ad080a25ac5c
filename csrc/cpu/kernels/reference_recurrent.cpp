// The reference kernels of the layers that carry a state.
#include "cpu/kernels/reference.h"

namespace catlass {
namespace {

std::vector<int64_t> rows_of(const TokenRuns& tokens, int64_t sequence) {
  std::vector<int64_t> rows;
  for (const Range& run : tokens.of(sequence)) {
    for (int64_t row = run.begin; row < run.end; ++row) rows.push_back(row);
  }
  return rows;
}

void convolve(const CausalConvArgs& args, int64_t sequence, const std::vector<int64_t>& rows,
              int64_t channel) {
  const int64_t kept = args.taps - 1, all = args.channels;
  // Of element `index` of `count` along the tokens, in one of several blocks.
  const auto place = [&](int64_t block, int64_t count, int64_t index) {
    return args.channels_first ? (block * all + channel) * count + index
                               : (block * count + index) * all + channel;
  };
  std::vector<double> u(kept);
  for (int64_t j = 0; args.past && j < kept; ++j) u[j] = args.past[place(sequence, kept, j)];
  for (int64_t t = 0; t < std::ssize(rows); ++t) {
    const int64_t y_index =
        args.channels_first ? place(sequence, std::ssize(rows), t) : rows[t] * all + channel;
    const float* x = args.x + (args.channels_first ? y_index : rows[t] * args.x_stride + channel);
    u.push_back(args.gated ? static_cast<double>(x[0]) * x[2 * all] : x[0]);
    double sum = args.bias ? args.bias[channel] : 0;
    for (int64_t j = 0; j < args.taps; ++j) sum += args.weight[place(0, args.taps, j)] * u[t + j];
    args.y[y_index] = static_cast<float>(activate_exactly(args.activation, sum) * (args.gated ? x[all] : 1));
  }
  for (int64_t j = 0; j < kept; ++j)
    args.present[place(sequence, kept, j)] = static_cast<float>(u[rows.size() + j]);
}

double factor_of(const LinearAttentionArgs& args, const float* x) {
  double squares = args.kNormEpsilon;
  for (int64_t i = 0; args.normalizes && i < args.key_size; ++i) squares += static_cast<double>(x[i]) * x[i];
  return args.normalizes ? 1 / std::sqrt(squares) : 1;
}

// The columns of a state are independent.
void recur(const LinearAttentionArgs& args, int64_t sequence, const std::vector<int64_t>& rows, int64_t head,
           int64_t column) {
  const int64_t keys = args.key_size, values = args.value_size;
  const auto place = [&](int64_t i) {
    return (sequence * args.heads + head) * keys * values +
           (args.state_is_transposed ? column * keys + i : i * values + column);
  };
  std::vector<double> state(keys);
  for (int64_t i = 0; args.past && i < keys; ++i) state[i] = args.past[place(i)];
  for (const int64_t row : rows) {
    const float *q = args.query(row, head), *k = args.key(row, head);
    const auto [log_decay, rate] = args.gates<double>(row, head);
    const double v = args.value(row, head)[column], k_factor = factor_of(args, k),
                 decay = std::exp(log_decay);
    double recalled = 0, y = 0;
    for (int64_t i = 0; i < keys; ++i) recalled += k[i] * k_factor * (state[i] *= decay);
    const double u = rate * (args.corrects ? v - recalled : v);
    for (int64_t i = 0; i < keys; ++i) y += q[i] * (state[i] += k[i] * k_factor * u);
    args.y[(row * args.heads + head) * values + column] =
        static_cast<float>(y * factor_of(args, q) * args.scale + (args.skip ? args.skip[head] * v : 0));
  }
  for (int64_t i = 0; i < keys; ++i) args.present[place(i)] = static_cast<float>(state[i]);
}

}  // namespace

void reference_causal_conv(const CausalConvArgs& args, const Executor&) {
  if (!args.channels_first) args.tokens.clear_padding(args.y, args.channels);
  for (int64_t sequence = 0; sequence < args.tokens.sequences(); ++sequence) {
    const std::vector<int64_t> rows = rows_of(args.tokens, sequence);
    for (int64_t channel = 0; channel < args.channels; ++channel) convolve(args, sequence, rows, channel);
  }
}

void reference_linear_attention(const LinearAttentionArgs& args, const Executor&) {
  args.tokens.clear_padding(args.y, args.heads * args.value_size);
  for (int64_t sequence = 0; sequence < args.tokens.sequences(); ++sequence) {
    const std::vector<int64_t> rows = rows_of(args.tokens, sequence);
    for (int64_t head = 0; head < args.heads; ++head) {
      for (int64_t column = 0; column < args.value_size; ++column) recur(args, sequence, rows, head, column);
    }
  }
}

void reference_gated_norm(const GatedNormArgs& args, const Executor&) {
  for (int64_t index = 0; index < args.rows * args.groups; ++index) {
    const int64_t group = index % args.groups;
    const float* x = args.x + index * args.size;
    const auto gate = [&](int64_t i) {
      return activate_exactly(args.activation,
                              args.gate[index / args.groups * args.gate_stride + group * args.size + i]);
    };
    double squares = 0;
    for (int64_t i = 0; i < args.size; ++i) squares += std::pow(x[i] * (args.gates_first ? gate(i) : 1), 2);
    const double factor = 1 / std::sqrt(squares / args.size + args.epsilon);
    for (int64_t i = 0; i < args.size; ++i)
      args.y[index * args.size + i] =
          static_cast<float>(x[i] * gate(i) * factor * args.weight[group * args.weight_stride + i]);
  }
}

}  // namespace catlass
