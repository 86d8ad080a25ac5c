#include <cstring>

#include "cpu/block/attention_block.h"

namespace catlass::cpu {
namespace {

class Int8AttentionBlock final : public AttentionBlock {
 public:
  Int8AttentionBlock(const AttentionArgs& args, const Tiles& tiles, int64_t max_tokens)
      : AttentionBlock(args, tiles), stored_(stored_size(DType::kInt8, args.head_size)) {
    const int64_t width = round_up(args.head_size, kCacheLine), groups = stored_ - args.head_size;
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
      const int64_t in_band = row % tiles_.int8_rows, first = row - in_band;
      load_query(row, scratch_);
      tiles_.quantize(scratch_, DType::kFloat32, args_.head_size, kCacheBlock,
                      queries_ + first * packed_.groups + in_band,
                      std::min<int64_t>(tiles_.int8_rows, rows() - first));
    }
  }

  // The tile reads whole vectors of whole runs of 16 keys. So it gets a copy, unless all those bytes lie
  // within the cache. Unseen slots may hold anything.
  bool reads_in_place(int64_t first_key, Range whole, Range keys) const {
    const Sequence& sequence = args_.sequences[tile_.batch];
    return (whole.end == keys.end || sequence.pages) && packed_.width == args_.head_size &&
           sequence.adjacent({first_key + whole.begin, first_key + whole.end});
  }

  const uint8_t* gather(const Heads& from, int64_t first_key, Range whole, Range keys, uint8_t* out) const {
    std::memset(out, 0, whole.size() * stored_ + kCacheLine);
    const bool adjacent =
        args_.sequences[tile_.batch].adjacent({first_key + keys.begin, first_key + keys.end});
    const int64_t run = adjacent ? keys.size() : 1;
    for (int64_t key = keys.begin; key < keys.end; key += run)
      std::memcpy(out + (key - whole.begin) * stored_, place(from, first_key + key), run * stored_);
    return out;
  }

  void pack(int64_t block, Range keys) {
    const int64_t first_key = block * kKeyBlock;
    const Range whole = {keys.begin / kLanes * kLanes, round_up(keys.end, kLanes)};
    const auto bytes = [](const char* data) { return reinterpret_cast<const uint8_t*>(data); };
    const auto read = [&, in_place = reads_in_place(first_key, whole, keys)](const Heads& from,
                                                                             uint8_t* copy) {
      return in_place ? bytes(place(from, first_key + whole.begin))
                      : gather(from, first_key, whole, keys, copy);
    };
    const Ahead ahead = following(block);
    tiles_.pack_int8_block(
        {read(args_.k, gathered_), read(args_.v, gathered_ + gathered_bytes()), stored_,
         static_cast<int>(whole.begin), static_cast<int>(whole.end), bytes(ahead.keys), bytes(ahead.values)},
        packed_);
  }

  void attend_keys(int64_t block, Range keys, RowResults results) override {
    pack(block, keys);
    for (int64_t row = 0; row < rows(); row += tiles_.int8_rows) {
      const Band band = band_at(row, tiles_.int8_rows, block);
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
