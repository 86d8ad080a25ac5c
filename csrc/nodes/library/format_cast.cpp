#include "nodes/library/library.h"

namespace catlass {
namespace {

class Cast {
 public:
  explicit Cast(const Node& node) : logical_(node.list("shape")), bits_(bits_of(node.input(0).dtype)) {
    const int from = node.choice("src", kLayoutNames), to = node.choice("dst", kLayoutNames);
    if ((from == 0) == (to == 0))
      fail("src is ", kLayoutNames[from], " and dst ", kLayoutNames[to], ", but exactly one must be nd");
    to_tiled = from == 0;
    layout_ = static_cast<Layout>(from + to);
    if (read_packed_type(node, "elem", {DType::kInt4, DType::kFloat4E2M1}) != DType::kNone) {
      if (node.input(0).dtype != DType::kUint8)
        fail("elem is set, so x must be uint8, but it is ", node.input(0).dtype);
      bits_ = 4;
    }
    if (!to_tiled && logical_.empty()) fail("dst=nd needs the attribute shape");
  }

  Shape logical(const Shape& x) const {
    if (!logical_.empty()) return Shape(logical_);
    return bits_ == 4 && x.rank() > 0 ? x.with(-1, checked_product(x[-1], 2)) : x;
  }
  TiledLayout layout(const Shape& x) const { return {layout_, logical(x), bits_}; }
  bool has_spare_nibble(const Shape& x) const { return bits_ == 4 && logical(x)[-1] % 2; }

  bool to_tiled;

 private:
  Integers logical_;
  int bits_;
  Layout layout_;
};

void clear_spare_nibbles(uint8_t* plain, const Shape& shape) {
  for (int64_t row = 1; row <= shape.rows(); ++row) plain[row * shape[-1] - 1] &= 15;
}

class FormatCast final : public KernelAdapter<MoveKernel> {
 public:
  FormatCast(const Node& node, const KernelChoice& choice) : KernelAdapter(choice), cast_(node) {}

  void run(const Call& call) const override {
    const Tensor x = call.input(0);
    const TiledLayout layout = cast_.layout(x.shape);
    require_shape("x", x, {cast_.to_tiled ? layout.plain : layout.tiled});
    void* y = call.output(0, cast_.to_tiled ? layout.tiled : layout.plain);
    if (!cast_.has_spare_nibble(x.shape))
      return kernel_->run(cast_.to_tiled ? layout.to_tiled(x.data, y) : layout.to_plain(x.data, y), call);
    if (cast_.to_tiled) {
      std::vector<uint8_t> clean(static_cast<const uint8_t*>(x.data),
                                 static_cast<const uint8_t*>(x.data) + x.shape.count());
      clear_spare_nibbles(clean.data(), layout.plain);
      return kernel_->run(layout.to_tiled(clean.data(), y), call);
    }
    kernel_->run(layout.to_plain(x.data, y), call);
    clear_spare_nibbles(static_cast<uint8_t*>(y), layout.plain);
  }

 private:
  Cast cast_;
};

// An unknown size is tried at two values; whatever follows it is unknown too.
std::vector<OutputRule> infer(const Node& node) {
  const Cast cast(node);
  const auto output_at = [&](int64_t guess) {
    Shape x;
    for (const int64_t size : node.input(0).shape) x.append(size < 0 ? guess : size);
    return cast.to_tiled ? cast.layout(x).tiled : cast.layout(x).plain;
  };
  const Shape low = output_at(1), high = output_at(128);
  std::vector<Extent> extents;
  for (int axis = 0; axis < low.rank(); ++axis)
    extents.push_back({.size = low[axis] == high[axis] ? low[axis] : -1});
  return {{node.input(0).dtype, extents}};
}

}  // namespace

OpDef format_cast_op() {
  const std::vector<DType> types = kFloats + kFp8 + std::vector{DType::kInt8, DType::kUint8, DType::kInt32};
  return {.domain = kDomain,
          .type = "FormatCast",
          .inputs = {{"x", types}},
          .outputs = {{"y", types}},
          .attributes = {{"src", "nd"}, {"dst", "nd"}, {"elem", ""}, {"shape", Integers{}}},
          .adapter = factory_of<FormatCast>,
          .infer = infer};
}

}  // namespace catlass
