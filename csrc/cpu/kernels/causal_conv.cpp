// Threads share strips of channels. A strip's inputs pass through a small window, behind the ones before
// them.
#include "cpu/kernels/function_kernel.h"
#include "cpu/kernels/reference.h"
#include "cpu/schedule/parallel.h"

namespace catlass::cpu {
namespace {

constexpr int64_t kWindowTokens = 16;
// A row of a strip fills a page, which the prefetcher follows. Its copy is padded, to spread over the cache.
constexpr int64_t kStripChannels = 1024, kWindowChannels = kStripChannels + kLanes;
constexpr int64_t kStripTokens = 4;

void run_strip(const CausalConvArgs& args, const Tiles& tiles, int64_t sequence, Range channels,
               float* window) {
  const int64_t kept = args.taps - 1, count = channels.size(), all = args.channels;
  const int64_t state = sequence * kept * all + channels.begin;
  for (int64_t j = 0; j < kept; ++j) {
    float* row = window + j * kWindowChannels;
    args.past ? std::copy_n(args.past + state + j * all, count, row) : std::fill_n(row, count, 0.0f);
  }
  for (const Range& run : args.tokens.of(sequence)) {
    for (int64_t first = run.begin; first < run.end; first += kStripTokens) {
      const int64_t rows = std::min(kStripTokens, run.end - first);
      const float* x = args.x + first * args.x_stride + channels.begin;
      tiles.epilogue({.rows = rows,
                      .columns = count,
                      .z = x,
                      .up = args.gated ? x + 2 * all : nullptr,
                      .ldz = args.x_stride,
                      .y = window + kept * kWindowChannels,
                      .y_type = DType::kFloat32,
                      .ldy = kWindowChannels});
      tiles.short_conv({window, kWindowChannels, args.weight + channels.begin, all, args.taps,
                        args.bias ? args.bias + channels.begin : nullptr, args.activation,
                        args.gated ? x + all : nullptr, args.x_stride, rows, count,
                        args.y + first * all + channels.begin, all});
      std::memmove(window, window + rows * kWindowChannels, kept * kWindowChannels * sizeof(float));
    }
  }
  for (int64_t j = 0; j < kept; ++j)
    std::copy_n(window + j * kWindowChannels, count, args.present + state + j * all);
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
  const LaneBuffer<float> scratch(lanes, checked_product(2 * args.taps + 3 * kWindowTokens, width + kLanes));
  for_each_item(executor, lanes, args.tokens.sequences() * strips, [&](int lane, int64_t item) {
    const Range channels = piece(args.channels, width, item % strips);
    // The tile reads whole vectors, and stale bytes could be slow subnormal numbers.
    if (channels.size() % kLanes)
      std::fill_n(scratch[lane], (args.taps + kWindowTokens) * (width + kLanes), 0.0f);
    args.channels_first ? run_transposed(args, tiles, item / strips, channels, scratch[lane])
                        : run_strip(args, tiles, item / strips, channels, scratch[lane]);
  });
  if (!args.channels_first) args.tokens.clear_padding(args.y, args.channels);
}

}  // namespace

KernelList<CausalConvKernel> kernels(Of<CausalConvKernel>) {
  return {{{"basic", "threads share the channels"}, kernel_of<causal_conv>},
          {kReference, kernel_of<reference_causal_conv>}};
}

}  // namespace catlass::cpu
