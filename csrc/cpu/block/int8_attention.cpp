#include <cstring>

#include "cpu/block/attention_block.h"

namespace catlass::cpu {
namespace {

const uint8_t* as_bytes(const char* data) { return reinterpret_cast<const uint8_t*>(data); }

class Int8AttentionBlock final : public AttentionBlock {
 public:
  Int8AttentionBlock(const AttentionArgs& args, const Tiles& tiles, int64_t max_tokens)
      : AttentionBlock(args, tiles), stored_(stored_size(DType::kInt8, args.head_size)) {
    const int64_t width = round_up(args.head_size, kCacheLine);
    const int64_t groups = stored_ - args.head_size;
    packed_ = {.size = args.head_size, .width = width, .groups = groups};
    memory_ =
        carve(Part{packed_.keys, kKeyBlock * width}, Part{packed_.values, kKeyBlock * width},
              Part{packed_.key_scales, groups * kKeyBlock}, Part{packed_.value_scales, groups * kKeyBlock},
              Part{packed_.top_scales, kKeyBlock}, Part{packed_.value_sums, (kKeyBlock / kLanes + 1) * width},
              Part{scratch_, kMaxTileRows * width}, Part{gathered_, 2 * gathered_bytes()},
              Part{queries_, max_tokens * group * groups});
  }

 private:
  int64_t gathered_bytes() const { return kKeyBlock * stored_ + kCacheLine; }

  void load_queries() override {
    for (int64_t row = 0; row < rows(); ++row) {
      const int64_t in_band = row % tiles_.int8_rows;
      const int64_t first = row - in_band;
      load_query(row, scratch_);
      tiles_.quantize(scratch_, DType::kFloat32, args_.head_size, kCacheBlock,
                      queries_ + first * packed_.groups + in_band,
                      std::min<int64_t>(tiles_.int8_rows, rows() - first));
    }
  }

  // The microkernel reads `whole` runs of 16 keys, in whole vectors. It gets a copy unless all those bytes
  // lie within the cache. Slots outside `keys` may hold anything.
  const uint8_t* read(const Heads& cache, int64_t first_key, Range whole, Range keys, uint8_t* copy) const {
    const bool in_place = (whole.end == keys.end || sequence().pages) && packed_.width == args_.head_size &&
                          sequence().adjacent({first_key + whole.begin, first_key + whole.end});
    if (in_place) return as_bytes(address_of(cache, first_key + whole.begin));
    std::memset(copy, 0, whole.size() * stored_ + kCacheLine);
    const int64_t run = sequence().adjacent({first_key + keys.begin, first_key + keys.end}) ? keys.size() : 1;
    for (int64_t key = keys.begin; key < keys.end; key += run)
      std::memcpy(copy + (key - whole.begin) * stored_, address_of(cache, first_key + key), run * stored_);
    return copy;
  }

  void load_block(int64_t block, Range keys) override {
    const int64_t first_key = block * kKeyBlock;
    const Range whole = {keys.begin / kLanes * kLanes, round_up(keys.end, kLanes)};
    // The running sums of the values start at the block's first key. A tail continues them.
    if (keys.begin == keys_in(block).begin)
      std::fill_n(packed_.value_sums + whole.begin / kLanes * packed_.width, packed_.width, 0.0f);
    const Ahead ahead = following(block);
    tiles_.pack_int8_block({read(args_.k, first_key, whole, keys, gathered_),
                            read(args_.v, first_key, whole, keys, gathered_ + gathered_bytes()), stored_,
                            static_cast<int>(whole.begin), static_cast<int>(whole.end), as_bytes(ahead.keys),
                            as_bytes(ahead.values)},
                           packed_);
  }

  void attend_rows(int64_t block, Range wanted, RowResults results) override {
    // The queries are stored band by band, so a band cannot start at just any row.
    const int height = tiles_.int8_rows;
    for (int64_t row = wanted.begin / height * height; row < wanted.end; row += height) {
      const Band band = band_at(row, height, block, wanted);
      if (band.any.empty()) continue;
      tiles_.int8_attention({queries_ + row * packed_.groups, band.height, &packed_, band.seen, band.any,
                             args_.softcap, scratch_, results.states + row,
                             results.values + row * value_stride, value_stride});
    }
  }

  const int64_t stored_;
  Buffer<char> memory_;
  Int8Keys packed_;
  Int8Group* queries_;
  float* scratch_;
  uint8_t* gathered_;
};

}  // namespace

std::unique_ptr<AttentionBlock> make_int8_attention(const AttentionArgs& args, const Tiles& tiles,
                                                    int64_t max_tokens) {
  return std::make_unique<Int8AttentionBlock>(args, tiles, max_tokens);
}

}  // namespace catlass::cpu
