// The reference kernels of the layers that carry a state.
#include "cpu/kernels/reference.h"
#include "cpu/kernels/saved_guesses.h"

namespace catlass {
namespace {

using State = std::vector<double>;

// Calls take(state, row, is_saved) for each of a sequence's tokens. Only guesses leave `state` as it is.
void walk(const TokenRuns& tokens, const GuessedRows* guesses, int64_t sequence, State& state, auto take) {
  const auto take_all = [&](State& advanced, std::span<const Range> runs, bool is_saved) {
    for (const Range& run : runs) {
      for (int64_t row = run.begin; row < run.end; ++row) take(advanced, row, is_saved);
    }
  };
  if (!guesses) return take_all(state, tokens.of(sequence), false);
  const GuessedRows::Sequence& rows = guesses->of(sequence);
  take_all(state, rows.accepted, true);
  take_all(state, {&rows.certain, 1}, false);
  std::vector<State> states(guesses->spare_states() + 1, state);
  for (const GuessedRows::Stretch& stretch : rows.stretches) {
    states[stretch.forks + 1] = states[stretch.forks];
    take_all(states[stretch.forks + 1], stretch.runs, false);
  }
}

void convolve(const CausalConvArgs& args, int64_t sequence, int64_t channel) {
  const int64_t kept = args.taps - 1, all = args.channels;
  const int64_t tokens = args.tokens.rows / args.tokens.sequences();
  // Of element `index` of `count` along the tokens, in one of several blocks.
  const auto place = [&](int64_t block, int64_t count, int64_t index) {
    return args.channels_first ? (block * all + channel) * count + index
                               : (block * count + index) * all + channel;
  };
  State state(kept);
  for (int64_t j = 0; args.past && j < kept; ++j) state[j] = args.past[place(sequence, kept, j)];
  walk(args.tokens, args.guesses, sequence, state, [&](State& u, int64_t row, bool is_saved) {
    const int64_t y_index = args.channels_first ? place(sequence, tokens, row % tokens) : row * all + channel;
    const int64_t x_index = args.channels_first ? y_index : row * args.x_stride + channel;
    const float* x =
        is_saved ? args.guesses->past() + row * args.guesses->width() + channel : args.x + x_index;
    u.push_back(args.gated ? static_cast<double>(x[0]) * x[2 * all] : x[0]);
    double sum = args.bias ? args.bias[channel] : 0;
    for (int64_t j = 0; j < args.taps; ++j) sum += args.weight[place(0, args.taps, j)] * u[j];
    u.erase(u.begin());
    if (is_saved) return;
    args.y[y_index] = static_cast<float>(activate_exactly(args.activation, sum) * (args.gated ? x[all] : 1));
  });
  for (int64_t j = 0; j < kept; ++j) args.present[place(sequence, kept, j)] = static_cast<float>(state[j]);
}

double factor_of(const LinearAttentionArgs& args, const float* x) {
  double squares = args.kNormEpsilon;
  for (int64_t i = 0; args.normalizes && i < args.key_size; ++i) squares += static_cast<double>(x[i]) * x[i];
  return args.normalizes ? 1 / std::sqrt(squares) : 1;
}

// The columns of a state are independent.
void recur(const LinearAttentionArgs& args, int64_t sequence, int64_t head, int64_t column) {
  const int64_t keys = args.key_size, values = args.value_size;
  const auto place = [&](int64_t i) {
    return (sequence * args.heads + head) * keys * values +
           (args.state_is_transposed ? column * keys + i : i * values + column);
  };
  State certain(keys);
  for (int64_t i = 0; args.past && i < keys; ++i) certain[i] = args.past[place(i)];
  walk(args.tokens, args.guesses, sequence, certain, [&](State& state, int64_t row, bool is_saved) {
    const LinearAttentionArgs& source = is_saved ? *args.saved : args;
    const float *q = source.query(row, head), *k = source.key(row, head);
    const auto [log_decay, rate] = source.gates<double>(row, head);
    const double v = source.value(row, head)[column], k_factor = factor_of(args, k),
                 decay = std::exp(log_decay);
    double recalled = 0, y = 0;
    for (int64_t i = 0; i < keys; ++i) recalled += k[i] * k_factor * (state[i] *= decay);
    const double u = rate * (args.corrects ? v - recalled : v);
    for (int64_t i = 0; i < keys; ++i) y += q[i] * (state[i] += k[i] * k_factor * u);
    if (is_saved) return;
    args.y[(row * args.heads + head) * values + column] =
        static_cast<float>(y * factor_of(args, q) * args.scale + (args.skip ? args.skip[head] * v : 0));
  });
  for (int64_t i = 0; i < keys; ++i) args.present[place(i)] = static_cast<float>(certain[i]);
}

}  // namespace

void reference_causal_conv(const CausalConvArgs& args, const Executor& executor) {
  if (!args.channels_first) args.tokens.clear_padding(args.y, args.channels);
  for (int64_t sequence = 0; sequence < args.tokens.sequences(); ++sequence) {
    for (int64_t channel = 0; channel < args.channels; ++channel) convolve(args, sequence, channel);
  }
  cpu::save_guesses(args.guesses, executor);
}

void reference_linear_attention(const LinearAttentionArgs& args, const Executor& executor) {
  args.tokens.clear_padding(args.y, args.heads * args.value_size);
  for (int64_t sequence = 0; sequence < args.tokens.sequences(); ++sequence) {
    for (int64_t head = 0; head < args.heads; ++head) {
      for (int64_t column = 0; column < args.value_size; ++column) recur(args, sequence, head, column);
    }
  }
  cpu::save_guesses(args.guesses, executor);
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
