// The general product in double precision, or in exact integers.
#include <cmath>
#include <numeric>

#include "core/scalar.h"
#include "cpu/kernels/reference.h"

namespace catlass {
namespace {

std::vector<double> read_lines(const Operand& operand, Range lines, const int32_t* zero_points) {
  std::vector<double> values;
  for (int64_t line = lines.begin; line < lines.end; ++line) {
    for (int64_t k = 0; k < operand.k; ++k)
      values.push_back(operand.at(line, k) - (zero_points ? zero_points[line] : 0));
  }
  return values;
}

// A less its zero points, in rows.
std::vector<double> read_left(const Product& product, const Operand& a) {
  if (!product.a_zero || a.type != DType::kFloat32) return read_lines(a, {0, a.lines}, product.a_zero);
  std::vector<double> values = read_lines(a, {0, a.lines}, nullptr);
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    const float zero = static_cast<float>(product.a_zero[i / a.k]);
    // ONNX defines the codes by a division in fp32.
    const float code = std::nearbyint(static_cast<float>(values[i]) / product.a_step) + zero;
    values[i] = std::min(255.0f, std::max(0.0f, code)) - zero;
  }
  return values;
}

// One term of Z, added to z[row * n + column].
void add_term(const Product& product, const Term& term, int64_t scale_block, std::vector<double>& z) {
  const int64_t k = product.k();
  const int64_t n = product.n();
  const int64_t size = scale_block ? scale_block : k;
  const std::vector<double> a = read_left(product, term.a);
  for (int64_t column = 0; column < n; ++column) {
    const std::vector<double> b = read_lines(*term.b, {column, column + 1}, product.b_zero);
    for (int64_t row = 0; row < product.m(); ++row) {
      for (int64_t block = 0; block * size < k; ++block) {
        const Range depth = piece(k, size, block);
        double sum = std::inner_product(b.data() + depth.begin, b.data() + depth.end,
                                        a.data() + row * k + depth.begin, 0.0);
        if (product.b_zero) sum = static_cast<int32_t>(static_cast<int64_t>(sum));
        if (product.b_scale) sum *= product.b_scale[block * n + column];
        if (product.a_scale) sum *= product.a_scale[row * ceil_div(k, size) + block];
        z[row * n + column] += sum;
      }
    }
  }
}

void write_element(const ProductArgs& args, const Product& product, int64_t row, int64_t column, double z) {
  const int64_t place = row * product.ldy + column;
  if (args.y_type == DType::kInt32) {
    const int64_t bias = product.integer_bias ? product.integer_bias[column] : 0;
    static_cast<int32_t*>(product.y)[place] = static_cast<int32_t>(static_cast<int64_t>(z) + bias);
    return;
  }
  if (const Levels* levels = product.z_levels) {
    const double level =
        std::clamp<double>(std::nearbyint(z / levels->step), levels->lowest, levels->highest);
    if (bits_of(args.y_type) == 8) {
      const int lowest_code = args.y_type == DType::kInt8 ? -128 : 0;
      static_cast<uint8_t*>(product.y)[place] = static_cast<int>(level - levels->lowest) + lowest_code;
      return;
    }
    z = level * levels->step;
  }
  z *= product.alpha;
  if (product.c && product.beta != 0) z += product.beta * read_element(product.c, args.c_type, place);
  z += (product.bias ? product.bias[column] : 0.0) + (product.row_bias ? product.row_bias[row] : 0.0);
  double y =
      activate_exactly(args.activation, z, args.slope) * (product.out_scale ? product.out_scale[column] : 1);
  if (product.residual) y += read_element(product.residual, args.y_type, place);
  if (args.y_type == DType::kInt8) {
    static_cast<int8_t*>(product.y)[place] =
        static_cast<int8_t>(y == y ? std::clamp(std::nearbyint(y), -128.0, 127.0) : 0);
  } else {
    write_float(product.y, args.y_type, place, static_cast<float>(y));
  }
}

struct Reference final : ProductKernel {
  WeightPtr pack(const Operand&) const override { return nullptr; }

  void run(const ProductArgs& args, const Executor&) const override {
    for (const Product& product : args.products) {
      std::vector<double> z(product.m() * product.n());
      add_term(product, product.term, args.scale_block, z);
      if (product.second.b) add_term(product, product.second, args.scale_block, z);
      for (int64_t i = 0; i < std::ssize(z); ++i)
        write_element(args, product, i / product.n(), i % product.n(), z[i]);
    }
  }
};

}  // namespace

std::unique_ptr<ProductKernel> make_reference_product(const Options&) {
  return std::make_unique<Reference>();
}

}  // namespace catlass
