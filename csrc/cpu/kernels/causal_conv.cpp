// Threads share strips of channels. A strip's inputs pass through a small window, behind the ones before
// them.
#include <cstring>

#include "cpu/kernels/function_kernel.h"
#include "cpu/kernels/reference.h"
#include "cpu/kernels/saved_guesses.h"
#include "cpu/schedule/parallel.h"

namespace catlass::cpu {
namespace {

constexpr int64_t kWindowTokens = 16;
// A row of a strip fills a page, which the prefetcher follows. Its copy is padded, to spread over the cache.
constexpr int64_t kStripChannels = 1024, kWindowChannels = kStripChannels + kLanes;
constexpr int64_t kStripTokens = 4;

// Some channels of one sequence.
struct Strip {
  const CausalConvArgs& args;
  const Tiles& tiles;
  Range channels;
  float* window;  // begins with the inputs of the last taps - 1 tokens

  // Moves the window over these rows of x. Their results go to y, unless that is null.
  void advance(const float* all_x, int64_t x_stride, Range run, float* y) const {
    const int64_t kept = args.taps - 1, count = channels.size(), all = args.channels;
    for (const Range rows : Chunks{run, kStripTokens}) {
      const float* x = all_x + rows.begin * x_stride + channels.begin;
      tiles.epilogue({.rows = rows.size(),
                      .columns = count,
                      .z = x,
                      .up = args.gated ? x + 2 * all : nullptr,
                      .ldz = x_stride,
                      .y = window + kept * kWindowChannels,
                      .y_type = DType::kFloat32,
                      .ldy = kWindowChannels});
      if (y)
        tiles.short_conv({window, kWindowChannels, args.weight + channels.begin, all, args.taps,
                          args.bias ? args.bias + channels.begin : nullptr, args.activation,
                          args.gated ? x + all : nullptr, x_stride, rows.size(), count,
                          y + rows.begin * all + channels.begin, all});
      std::memmove(window, window + rows.size() * kWindowChannels, kept * kWindowChannels * sizeof(float));
    }
  }

  void advance(Range run) const { advance(args.x, args.x_stride, run, args.y); }
};

// The windows from which the stretches start lie in `states`.
void run_guesses(const Strip& strip, const GuessedRows::Sequence& sequence, float* states) {
  const int64_t size = (strip.args.taps - 1) * kWindowChannels;
  std::copy_n(strip.window, size, states);
  for (const GuessedRows::Stretch& stretch : sequence.stretches) {
    std::copy_n(states + stretch.forks * size, size, strip.window);
    for (const Range& run : stretch.runs) strip.advance(run);
    std::copy_n(strip.window, size, states + (stretch.forks + 1) * size);
  }
}

void run_strip(const CausalConvArgs& args, const Tiles& tiles, int64_t sequence, Range channels,
               float* window) {
  const int64_t kept = args.taps - 1, count = channels.size(), all = args.channels;
  const int64_t state = sequence * kept * all + channels.begin;
  for (int64_t j = 0; j < kept; ++j) {
    float* row = window + j * kWindowChannels;
    args.past ? std::copy_n(args.past + state + j * all, count, row) : std::fill_n(row, count, 0.0f);
  }
  const Strip strip = {args, tiles, channels, window};
  const GuessedRows* guesses = args.guesses;
  if (guesses) {
    for (const Range& run : guesses->of(sequence).accepted)
      strip.advance(guesses->past(), guesses->width(), run, nullptr);
    strip.advance(guesses->of(sequence).certain);
  } else {
    for (const Range& run : args.tokens.of(sequence)) strip.advance(run);
  }
  for (int64_t j = 0; j < kept; ++j)
    std::copy_n(window + j * kWindowChannels, count, args.present + state + j * all);
  if (guesses) run_guesses(strip, guesses->of(sequence), window + (kept + kStripTokens) * kWindowChannels);
}

// From [count][length], with rows `stride` apart, to [length][16].
void gather(const Tiles& tiles, const float* from, int64_t stride, int64_t count, int64_t length, float* to) {
  if (length < kLanes) {
    for (int64_t i = 0; i < count * (length > 0); ++i) {
      for (int64_t j = 0; j < length; ++j) to[j * kLanes + i] = from[i * stride + j];
    }
    return;
  }
  const void* rows[kLanes];
  for (int64_t i = 0; i < kLanes; ++i) rows[i] = from + std::min(i, count - 1) * stride;
  tiles.transpose_keys(rows, DType::kFloat32, length / kLanes * kLanes, to);
  gather(tiles, from + length / kLanes * kLanes, stride, count, length % kLanes,
         to + length / kLanes * kLanes * kLanes);
}

void scatter(const float* from, int64_t count, int64_t length, float* to, int64_t stride) {
  for (int64_t i = 0; i < count; ++i) {
    for (int64_t j = 0; j < length; ++j) to[i * stride + j] = from[j * kLanes + i];
  }
}

void run_transposed(const CausalConvArgs& args, const Tiles& tiles, int64_t sequence, Range channels,
                    float* window) {
  const int64_t kept = args.taps - 1, count = channels.size(),
                tokens = args.tokens.rows / args.tokens.sequences();
  const int64_t channel = sequence * args.channels + channels.begin;
  float *weight = window + (kept + kWindowTokens) * kLanes, *y = weight + args.taps * kLanes;
  float* transposed = y + kWindowTokens * kLanes;
  gather(tiles, args.weight + channels.begin * args.taps, args.taps, count, args.taps, weight);
  args.past ? gather(tiles, args.past + channel * kept, kept, count, kept, window)
            : void(std::fill_n(window, kept * kLanes, 0.0f));
  for (int64_t first = 0; first < tokens; first += kWindowTokens) {
    const int64_t rows = std::min(kWindowTokens, tokens - first);
    gather(tiles, args.x + channel * tokens + first, tokens, count, rows, window + kept * kLanes);
    tiles.short_conv({window, kLanes, weight, kLanes, args.taps,
                      args.bias ? args.bias + channels.begin : nullptr, args.activation, nullptr, 0, rows,
                      count, y, kLanes});
    float* out = args.y + channel * tokens + first;
    if (rows == kLanes && count == kLanes) {
      gather(tiles, y, kLanes, kLanes, kLanes, transposed);
      for (int64_t i = 0; i < kLanes; ++i) std::copy_n(transposed + i * kLanes, kLanes, out + i * tokens);
    } else {
      scatter(y, count, rows, out, tokens);
    }
    std::memmove(window, window + rows * kLanes, kept * kLanes * sizeof(float));
  }
  scatter(window, count, kept, args.present + channel * kept, kept);
}

void causal_conv(const CausalConvArgs& args, const Tiles& tiles, const Executor& executor) {
  const int64_t width = args.channels_first ? kLanes : kStripChannels,
                strips = ceil_div(args.channels, width);
  const int lanes = lanes_for_elements(executor, (args.tokens.rows + 2 * args.taps) * args.channels);
  const int64_t windows = 2 + (args.guesses ? args.guesses->spare_states() : 0);
  const LaneBuffer<float> scratch(lanes,
                                  checked_product(windows * args.taps + 3 * kWindowTokens, width + kLanes));
  for_each_item(executor, lanes, args.tokens.sequences() * strips, [&](int lane, int64_t item) {
    const Range channels = piece(args.channels, width, item % strips);
    // The tile reads whole vectors, and stale bytes could be slow subnormal numbers.
    if (channels.size() % kLanes)
      std::fill_n(scratch[lane], (args.taps + kWindowTokens) * (width + kLanes), 0.0f);
    args.channels_first ? run_transposed(args, tiles, item / strips, channels, scratch[lane])
                        : run_strip(args, tiles, item / strips, channels, scratch[lane]);
  });
  save_guesses(args.guesses, executor);
  if (!args.channels_first) args.tokens.clear_padding(args.y, args.channels);
}

}  // namespace

KernelList<CausalConvKernel> kernels(Of<CausalConvKernel>) {
  return {{{"basic", "threads share the channels"}, kernel_of<causal_conv>},
          {kReference, kernel_of<reference_causal_conv>}};
}

}  // namespace catlass::cpu
