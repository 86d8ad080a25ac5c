// Uploads a weight as the model stores it, and turns it into records on the GPU.
#include <string_view>

#include "cuda/block/move.h"
#include "cuda/block/weight.h"
#include "cuda/runtime/allocator.h"
#include "cuda/tile/decode.cuh"
#include "formats/rotated.h"

namespace catlass::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kGroup = kRecordDepth / 4;
// Scales stay under 2^6, so that one times an 8-bit code stays under 2^14.
constexpr int kScaleTop = 6;
constexpr int kValueTop = 14;

struct Weight final : PackedWeight {
  using PackedWeight::PackedWeight;
  int64_t bytes() const override { return size; }

  int64_t size = 0;
  std::shared_ptr<char> memory;
  Records records = {};
};

struct Packing {
  WeightView from;
  Records to;
  // What the GPU needs of from.format, which lies on the host.
  const float* levels;  // of each code; null for integers and floats
  int has_e8m0_scales;
  int bits;
};

__device__ float value_at(const Table& table, int64_t row, int64_t column) {
  if (table.float_type != DType::kNone)
    return load_float(table.data, table.float_type, row * table.row_stride + column * table.column_stride);
  return table.code(row, column);
}

__device__ float scale_at(const Packing& p, int64_t row, int64_t block) {
  return p.has_e8m0_scales ? widen_e8m0(p.from.scales.code(row, block)) : value_at(p.from.scales, row, block);
}

__device__ float zero_at(const WeightView& view, int64_t row, int64_t block) {
  return view.zero_points.data ? value_at(view.zero_points, row, block) : 1 << (view.values.bits - 1);
}

__device__ float weight_at(const Packing& p, int64_t row, int64_t column) {
  const float value = value_at(p.from.values, row, column);
  if (!p.from.format) return value;
  const int64_t block = column / p.from.block_size;
  return (p.levels ? p.levels[int(value)] : value - zero_at(p.from, row, block)) * scale_at(p, row, block);
}

// The 64 codes around a column of a rotated weight, and after them the byte of their sub-scales.
__device__ const uint8_t* rotated_group(const Packing& p, int64_t row, int column) {
  return static_cast<const uint8_t*>(p.from.values.data) + row * p.from.values.row_stride +
         column / kRotation * RotatedCodes{p.bits}.stored_bytes();
}

__device__ uint32_t code_at(const Packing& p, int64_t row, int column) {
  if (!p.to.is_rotated) return p.from.values.code(row, column);
  const uint8_t* words = rotated_group(p, row, column) + column % kRotation / kSubBlock * 4 * p.bits;
  return RotatedCodes{p.bits}.level(words, column % kSubBlock) + (1 << (p.to.bits - 1));
}

__device__ int sub_scale_at(const Packing& p, int64_t row, int column) {
  const int both = rotated_group(p, row, column)[8 * p.bits];
  return RotatedCodes{p.bits}.sub_scale(both >> column % kRotation / kSubBlock * 4 & 15);
}

// A block for each row, padding included. Its threads take groups of 32 k.
__global__ void pack_row(Packing p) {
  take_over();
  const int row = blockIdx.x, bits = p.to.bits;
  const int unit = p.to.is_rotated ? kRotation : 1;
  const int64_t k = row < p.from.n ? (p.from.k + unit - 1) / unit * unit : 0;
  float largest = 0;
  for (int64_t i = threadIdx.x; i * (bits < 16 ? p.from.block_size : 1) < k; i += blockDim.x)
    largest = fmaxf(largest, fabsf(bits < 16 ? scale_at(p, row, i) : weight_at(p, row, i)));
  const float factor = normalizer(across_block<Largest>(largest), bits < 16 ? kScaleTop : kValueTop);
  if (threadIdx.x == 0) p.to.factors[row] = p.to.is_rotated && k ? scale_at(p, row, 0) : 1 / factor;

  for (int group = threadIdx.x; group < 4 * p.to.steps; group += blockDim.x) {
    char* record = p.to.record(row / kRecordRows, group / 4);
    const Place place = Place::of(row, group % 4);
    const int first = group * kGroup, in_word = 32 / bits;
    for (int word = 0; word < bits; ++word) {
      uint32_t packed = 0;
      for (int i = 0, column = first + word * in_word; i < in_word && column < k; ++i, ++column) {
        const uint32_t code = bits < 16
                                  ? code_at(p, row, column)
                                  : __half_as_ushort(__float2half_rn(weight_at(p, row, column) * factor));
        packed |= code << (bits == 4 ? nibble_shift(i) : i * bits);
      }
      reinterpret_cast<uint32_t*>(record + place.vector(bits, word / 4))[word % 4] = packed;
    }
    const auto write = [&](int table, float value) {
      reinterpret_cast<__half*>(record + place.pair(bits, table))[place.half] = __float2half_rn(value);
    };
    const int64_t block = first / p.from.block_size;
    if (bits < 16)
      write(0, first >= k        ? 0
               : p.to.is_rotated ? sub_scale_at(p, row, first)
                                 : scale_at(p, row, block) * factor);
    if (p.to.has_zeros) write(1, 1024 + (first < k ? zero_at(p.from, row, block) : 0));
  }
}

struct Comparison {
  const uint32_t *one, *other;
  int64_t words;
  int* differs;
};

__global__ void compare_words(Comparison p) {
  take_over();
  if (thread_index() < p.words && p.one[thread_index()] != p.other[thread_index()]) *p.differs = 1;
}

bool is_equal(const Turn& turn, const Weight& one, const Weight& other) {
  if (one.n != other.n || one.k != other.k || one.records.record_bytes() != other.records.record_bytes() ||
      one.records.is_rotated != other.records.is_rotated)
    return false;
  const auto flag = scratch<int>(sizeof(int));
  int differs = 0;
  upload(turn, flag.get(), &differs, sizeof differs);
  const auto words = [](const Weight& weight) {
    return reinterpret_cast<const uint32_t*>(weight.memory.get());
  };
  turn.launch(compare_words, ceil_div(one.size / 4, kThreads), kThreads, 0,
              Comparison{words(one), words(other), one.size / 4, flag.get()});
  download(turn, &differs, flag.get(), sizeof differs);
  return !differs;
}

std::string_view bytes_of(const Table& table, int64_t rows, int64_t columns) {
  if (!table.data || rows == 0 || columns == 0) return {};
  const int64_t elements = (rows - 1) * table.row_stride + (columns - 1) * table.column_stride + 1;
  const int bits = table.float_type == DType::kNone ? table.bits : bits_of(table.float_type);
  return {static_cast<const char*>(table.data), static_cast<size_t>(ceil_div(elements * bits, 8))};
}

// The copy that is there already, such as a tied embedding's, or else this one.
WeightPtr shared(const Turn& turn, std::string_view values, std::shared_ptr<const Weight> weight) {
  static auto& known = *new std::multimap<size_t, std::weak_ptr<const Weight>>;
  std::erase_if(known, [](const auto& entry) { return entry.second.expired(); });
  const size_t key = std::hash<std::string_view>()(values.substr(values.size() / 2, 4096));
  for (auto [entry, end] = known.equal_range(key); entry != end; ++entry) {
    if (const auto other = entry->second.lock(); other && is_equal(turn, *weight, *other)) return other;
  }
  known.emplace(key, weight);
  return weight;
}

}  // namespace

WeightPtr pack_weight(const WeightView& view, Lifetime lifetime) {
  const Turn turn;
  const bool coded =
      view.integers() && view.block_size % kGroup == 0 && view.zero_points.float_type == DType::kNone;
  const auto weight = std::make_shared<Weight>(view.n, view.k);
  Records& records = weight->records;
  records.n = static_cast<int>(view.n);
  records.steps = static_cast<int>(ceil_div(view.k, kRecordDepth));
  records.bits = !coded && !view.rotated() ? 16 : view.format->bits > 4 ? 8 : 4;
  records.is_rotated = view.rotated();
  records.has_zeros = coded && (view.zero_points.data || view.values.bits == 2);
  const int64_t rows = round_up(view.n, kWeightRowUnit);
  const int64_t bytes = rows / kRecordRows * records.steps * records.record_bytes();
  weight->size = bytes + rows * sizeof(float);
  weight->memory = scratch<char>(weight->size);
  records.data = weight->memory.get();
  records.factors = reinterpret_cast<float*>(records.data + bytes);

  std::vector<float> levels;
  for (int code = 0; view.format && view.format->level && code < 1 << view.format->bits; ++code)
    levels.push_back(view.format->level(code));
  Packing packing = {view, records, nullptr, view.format && view.format->has_e8m0_scales,
                     view.format ? view.format->bits : 0};
  const int64_t stored_k = view.rotated() ? view.values.row_stride : view.k;
  std::vector<std::shared_ptr<void>> originals;
  for (Table* table : {&packing.from.values, &packing.from.scales, &packing.from.zero_points}) {
    const int64_t columns = table == &packing.from.values ? stored_k : ceil_div(view.k, view.block_size);
    const std::string_view stored = bytes_of(*table, view.n, columns);
    table->data = originals.emplace_back(scratch(stored.size())).get();
    upload(turn, originals.back().get(), stored.data(), stored.size());
  }
  packing.levels = turn.stage(levels);
  turn.launch(pack_row, rows, threads_for(4 * records.steps, kThreads), 0, packing);
  // Kernels read weights without waiting for the kernel before them.
  turn->wait();
  return lifetime == Lifetime::kConstant ? shared(turn, bytes_of(view.values, view.n, stored_k), weight)
                                         : weight;
}

const Records& records_of(const PackedWeight& weight) { return static_cast<const Weight&>(weight).records; }

}  // namespace catlass::cuda
