// Kernels whose rows are independent, so that threads simply share them out.
#include "cpu/block/panels.h"
#include "cpu/kernels/function_kernel.h"
#include "cpu/kernels/reference.h"
#include "cpu/schedule/parallel.h"

namespace catlass::cpu {
namespace {

constexpr int64_t kElementsInItem = 8192;

// Calls work(scratch, row) for each row; scratch holds the width, rounded up to whole vectors.
template <class Work>
void for_each_row(const Executor& executor, int64_t rows, int64_t width, Work work) {
  const int lanes = lanes_for_elements(executor, rows * width);
  const int64_t rows_in_item = ceil_div(kElementsInItem, width);
  const LaneBuffer<float> scratch(lanes, width);
  for_each_item(executor, lanes, ceil_div(rows, rows_in_item), [&](int lane, int64_t item) {
    const Range columns = piece(rows, rows_in_item, item);
    for (int64_t row = columns.begin; row < columns.end; ++row) work(scratch[lane], row);
  });
}

class Norm final : public NormKernel {
 public:
  explicit Norm(const Options& options) : tiles_(tiles_for(options.isa)) {}

  void run(const NormArgs& args, const Executor& executor) const override {
    const int64_t width = args.width(), residual_count = args.residual.shape.count();
    const DType type = args.x.dtype;
    for_each_row(executor, args.x.shape.count() / width, width, [&](float* scratch, int64_t row) {
      const int64_t first = row * width;
      tiles_.norm(
          {.width = width,
           .type = type,
           .x = advance(args.x.data, type, first),
           .residual = args.residual ? advance(args.residual.data, type, first % residual_count) : nullptr,
           .input_bias = args.input_bias.data,
           .weight_type = args.weight.dtype,
           .weight = args.weight.data,
           .bias = args.bias.data,
           .centered = args.centered,
           .epsilon = args.epsilon,
           .y = advance(args.y, type, first),
           .sum = args.sum ? advance(args.sum, type, first) : nullptr,
           .mean = args.mean ? args.mean + row : nullptr,
           .inverse_deviation = args.inverse_deviation ? args.inverse_deviation + row : nullptr,
           .scratch = scratch});
    });
  }

  void run(const HeadNormArgs& args, const Executor& executor) const override {
    const int64_t width = args.x.shape[-1], normalized = args.weight.shape.count();
    for_each_row(executor, args.x.shape.rows(), width, [&](float* scratch, int64_t row) {
      NormRow head = {};
      head.width = args.size();
      head.type = head.weight_type = DType::kFloat32;
      head.epsilon = args.epsilon;
      head.scratch = scratch;
      const float* x = args.row(row) + args.start;
      float* y = std::copy(args.row(row), x, args.y + row * width);
      for (int64_t first = 0; first < normalized; first += args.size()) {
        head.x = x + first;
        head.weight = args.gains() + first;
        head.y = y + first;
        tiles_.norm(head);
      }
      std::copy(x + normalized, args.row(row + 1), y + normalized);
    });
  }

 private:
  const Tiles& tiles_;
};

class Embedding final : public EmbeddingKernel {
 public:
  explicit Embedding(const Options& options) : tiles_(tiles_for(options.isa)) {}

  WeightPtr pack(const WeightView& weight, Lifetime lifetime) const override {
    return std::make_shared<Panels>(weight, lifetime);
  }

  void run(const EmbeddingArgs& args, const Executor& executor) const override {
    const auto& table = static_cast<const Panels&>(*args.table);
    for_each_row(executor, args.ids.shape.count(), table.k, [&](float* scratch, int64_t position) {
      table.read_row(args.row(position), tiles_, scratch);
      tiles_.convert(scratch, DType::kFloat32, advance(args.y, args.y_type, position * table.k), args.y_type,
                     table.k);
    });
  }

 private:
  const Tiles& tiles_;
};

void gated_activation(const GateArgs& args, const Tiles& tiles, const Executor& executor) {
  const int64_t pieces = ceil_div(args.columns, kElementsInItem);
  const int lanes = lanes_for_elements(executor, args.rows * args.columns);
  for_each_item(executor, lanes, args.rows * pieces, [&](int, int64_t item) {
    const Range columns = piece(args.columns, kElementsInItem, item % pieces);
    const int64_t row = item / pieces;
    tiles.epilogue({.rows = 1,
                    .columns = columns.size(),
                    .z = advance(args.gate, args.type, row * args.stride + columns.begin),
                    .up = advance(args.up, args.type, row * args.stride + columns.begin),
                    .z_type = args.type,
                    .ldz = 0,
                    .activation = args.activation,
                    .y = advance(args.y, args.y_type, row * args.columns + columns.begin),
                    .y_type = args.y_type,
                    .ldy = 0});
  });
}

void gated_norm(const GatedNormArgs& args, const Tiles& tiles, const Executor& executor) {
  const int64_t width = args.groups * args.size;
  for_each_row(executor, args.rows, width, [&](float* scratch, int64_t row) {
    const float* x = args.x + row * width;
    float* y = args.y + row * width;
    const auto gate = [&](const float* from, float* to) {
      tiles.epilogue({.rows = 1,
                      .columns = width,
                      .z = args.gate + row * args.gate_stride,
                      .up = from,
                      .ldz = 0,
                      .activation = args.activation,
                      .y = to,
                      .y_type = DType::kFloat32,
                      .ldy = 0});
    };
    if (args.gates_first) gate(x, scratch);
    NormRow group = {};
    group.width = args.size;
    group.type = group.weight_type = DType::kFloat32;
    group.epsilon = args.epsilon;
    for (int64_t index = 0; index < args.groups; ++index) {
      group.x = (args.gates_first ? scratch : x) + index * args.size;
      group.weight = args.weight + index * args.weight_stride;
      group.y = (args.gates_first ? y : scratch) + index * args.size;
      tiles.norm(group);
    }
    if (!args.gates_first) gate(scratch, y);
  });
}

template <class Real>
void turn(const RotaryArgs& args, const float* x, const float* cos, const float* sin, float* __restrict y) {
  const int64_t pairs = args.pairs, second = args.has_whole_tables ? pairs : 0;
  const auto turn_all = [&](int64_t step, int64_t gap) {
    for (int64_t i = 0; i < pairs; ++i)
      y[i * step] = static_cast<float>(Real(x[i * step]) * cos[i] - Real(x[i * step + gap]) * sin[i]);
    for (int64_t i = 0; i < pairs; ++i)
      y[i * step + gap] =
          static_cast<float>(Real(x[i * step + gap]) * cos[second + i] + Real(x[i * step]) * sin[second + i]);
  };
  args.interleaved ? turn_all(2, 1) : turn_all(1, pairs);
}

template <class Real>
void rotate(const RotaryArgs& args, const Tiles& tiles, const Executor& executor) {
  const int64_t heads = args.shape[1], tokens = args.shape[2], size = args.shape[3];
  for_each_row(executor, args.shape.rows(), 4 * size, [&](float* scratch, int64_t row) {
    const auto at = [&](const Heads& all) {
      return all.at(row / heads / tokens, row % heads, row / heads % tokens);
    };
    const auto floats = [&](const Heads& all, int64_t count, float* copy) -> const float* {
      if (all.dtype == DType::kFloat32) return static_cast<const float*>(at(all));
      tiles.convert(at(all), all.dtype, copy, DType::kFloat32, count);
      return copy;
    };
    const int64_t entries = args.pairs << args.has_whole_tables;
    float* y = args.y.dtype == DType::kFloat32 ? static_cast<float*>(at(args.y)) : scratch;
    const float* x = floats(args.x, size, scratch + size);
    turn<Real>(args, x, floats(args.cos, entries, scratch + 2 * size),
               floats(args.sin, entries, scratch + 3 * size), y);
    std::copy(x + 2 * args.pairs, x + size, y + 2 * args.pairs);
    if (y == scratch) tiles.convert(y, DType::kFloat32, at(args.y), args.y.dtype, size);
  });
}

}  // namespace

KernelList<NormKernel> kernels(Of<NormKernel>) {
  return {{{"basic", "threads share the rows"}, make_kernel<Norm>}, {kReference, make_reference_norm}};
}

KernelList<EmbeddingKernel> kernels(Of<EmbeddingKernel>) {
  return {{{"basic", "decodes rows from the packed table, which a tied output layer shares"},
           make_kernel<Embedding>},
          {kReference, make_reference_embedding}};
}

KernelList<GateKernel> kernels(Of<GateKernel>) {
  return {{{"basic", "threads share the elements"}, kernel_of<gated_activation>},
          {kReference, kernel_of<reference_gate>}};
}

KernelList<GatedNormKernel> kernels(Of<GatedNormKernel>) {
  return {{{"basic", "threads share the rows"}, kernel_of<gated_norm>},
          {kReference, kernel_of<reference_gated_norm>}};
}

KernelList<RotaryKernel> kernels(Of<RotaryKernel>) {
  return {{{"basic", "threads share the heads"}, kernel_of<rotate<float>>},
          {kReference, kernel_of<rotate<double>>}};
}

}  // namespace catlass::cpu
