// Norms, the gated activation and quantization by token: a block for each row.
#include "cuda/epilogue/finish.h"
#include "cuda/kernels/kernels.h"
#include "cuda/tile/elements.cuh"

namespace catlass::cuda {
namespace {

constexpr int kThreads = 512;

struct Norming {
  const void *x, *residual, *input_bias, *weight, *bias;
  void *y, *sum;
  float *mean, *inverse_deviation;
  int64_t residual_rows;
  int width;
  DType type, weight_type;
  float epsilon;
  int64_t centered;
};

__global__ void __launch_bounds__(kThreads) norm_row(Norming p) {
  take_over();
  const int64_t first = int64_t{blockIdx.x} * p.width;
  const int own = threadIdx.x * Chunk::kSize, stride = blockDim.x * Chunk::kSize;
  const auto add = [&](Chunk& to, const void* data, DType type, int64_t place, int count) {
    if (!data) return;
    const Chunk more = Chunk::load(data, type, place, count);
#pragma unroll
    for (int i = 0; i < Chunk::kSize; ++i) to.values[i] += more.values[i];
  };
  const auto load = [&](int column) {
    Chunk sums = Chunk::load(p.x, p.type, first + column, p.width - column);
    if (p.residual)
      add(sums, p.residual, p.type, blockIdx.x % p.residual_rows * p.width + column, p.width - column);
    add(sums, p.input_bias, p.type, column, p.width - column);
    return sums;
  };
  // For most models a thread has one chunk, which it reads once.
  const Chunk held_weight = Chunk::load(p.weight, p.weight_type, own, p.width - own), held = load(own);
  const auto total = [&](auto term) {
    float sum = 0;
    for (int column = own; column < p.width; column += stride) {
      const Chunk sums = column == own ? held : load(column);
#pragma unroll
      for (int i = 0; i < Chunk::kSize; ++i) sum += column + i < p.width ? term(sums.values[i]) : 0.0f;
    }
    return across_block<Sum>(sum) / p.width;
  };
  const float mean = p.centered ? total([](float x) { return x; }) : 0.0f;
  const float factor = 1 / sqrtf(total([&](float x) { return (x - mean) * (x - mean); }) + p.epsilon);
  if (threadIdx.x == 0 && p.mean) p.mean[blockIdx.x] = mean;
  if (threadIdx.x == 0 && p.inverse_deviation) p.inverse_deviation[blockIdx.x] = factor;
  for (int column = own; column < p.width; column += stride) {
    const int count = p.width - column;
    Chunk y = column == own ? held : load(column);
    const Chunk weight = column == own ? held_weight : Chunk::load(p.weight, p.weight_type, column, count);
    if (p.sum) y.store(p.sum, p.type, first + column, count);
#pragma unroll
    for (int i = 0; i < Chunk::kSize; ++i) y.values[i] = (y.values[i] - mean) * factor * weight.values[i];
    add(y, p.bias, p.weight_type, column, count);
    y.store(p.y, p.type, first + column, count);
  }
}

struct HeadNorming {
  const float *x, *gains;
  float* y;
  int width, heads, size;
  float epsilon;
};

__global__ void norm_heads(HeadNorming p) {
  take_over();
  const float* x = p.x + int64_t{blockIdx.x} * p.width;
  float* y = p.y + int64_t{blockIdx.x} * p.width;
  for (int head = threadIdx.x / kWarp; head < p.heads; head += blockDim.x / kWarp) {
    const int first = head * p.size + threadIdx.x % kWarp, end = (head + 1) * p.size;
    float squares = 0;
    for (int i = first; i < end; i += kWarp) squares += x[i] * x[i];
    const float factor = 1 / sqrtf(across_lanes<Sum>(squares) / p.size + p.epsilon);
    for (int i = first; i < end; i += kWarp) y[i] = x[i] * factor * p.gains[i];
  }
  for (int i = p.heads * p.size + threadIdx.x; i < p.width; i += blockDim.x) y[i] = x[i];
}

struct Norm final : NormKernel {
  void run(const NormArgs& args, const Executor&) const override {
    const int width = small(args.width(), "elements in a row");
    Turn().launch(
        norm_row, args.x.shape.count() / width, threads_for(ceil_div(width, Chunk::kSize), kThreads), 0,
        Norming{args.x.data, args.residual.data, args.input_bias.data, args.weight.data, args.bias.data,
                args.y, args.sum, args.mean, args.inverse_deviation, args.residual.shape.count() / width,
                width, args.x.dtype, args.weight.dtype, args.epsilon, args.centered});
  }

  void run(const HeadNormArgs& args, const Executor&) const override {
    const int heads = small(args.weight.shape[0], "heads");
    Turn().launch(norm_heads, args.x.shape.rows(), threads_for(int64_t{heads} * kWarp), 0,
                  HeadNorming{args.row(0), args.gains(), args.y, small(args.x.shape[-1], "elements in a row"),
                              heads, static_cast<int>(args.size()), args.epsilon});
  }
};

struct Gate final : GateKernel {
  void run(const GateArgs& args, const Executor&) const override { finish(Turn(), args, nullptr); }
};

// Rounds as the CPU does, code for code.
__global__ void quantize_row(QuantizeArgs p) {
  take_over();
  const int64_t first = blockIdx.x * p.columns;
  const auto at = [&](int64_t i) {
    return __fmul_rn(load_float(p.x, p.type, first + i), p.smooth ? p.smooth[i] : 1.0f);
  };
  float largest = 0, poison = 0;
  for (int64_t i = threadIdx.x; i < p.columns; i += blockDim.x) {
    largest = fmaxf(largest, fabsf(at(i)));
    poison += at(i) * 0.0f;
  }
  largest = across_block<Largest>(largest);
  largest += across_block<Sum>(poison);
  const float ratio = largest >= 1e-36f ? 127.0f / largest : 0.0f;
  for (int64_t i = threadIdx.x; i < p.columns; i += blockDim.x)
    static_cast<int8_t*>(p.codes)[first + i] = ratio > 0 ? __float2int_rn(at(i) * ratio) : 0;
  if (threadIdx.x == 0)
    static_cast<float*>(p.scales)[p.scale_place(blockIdx.x)] = ratio > 0 ? 1 / ratio : largest * 0.0f;
}

struct Quantize final : QuantizeKernel {
  void run(const QuantizeArgs& args, const Executor&) const override {
    Turn().launch(quantize_row, args.rows, threads_for(args.columns / 4, kThreads), 0, args);
  }
};

}  // namespace

std::unique_ptr<NormKernel> make_norm() { return std::make_unique<Norm>(); }
std::unique_ptr<GateKernel> make_gate() { return std::make_unique<Gate>(); }
std::unique_ptr<QuantizeKernel> make_quantize() { return std::make_unique<Quantize>(); }

}  // namespace catlass::cuda
