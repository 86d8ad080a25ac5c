// The contracts of the tiles that multiply activations by the panels of a GGUF type (formats/gguf_panels.h).
// The `format.index` of their PanelRun counts TiledGgufTypes.
#pragma once

#include "cpu/tile/linear_tiles.h"
#include "formats/gguf_panels.h"

namespace catlass::cpu {

// 32 activations of one row, rounded as in an Int8Group, with what one type needs for each of its sub-blocks.
struct GgufGroup {
  int8_t codes[32];
  float scale;
  union {
    float sums[2];      // for a type with minimums: the sum of the codes, times the scale
    int32_t starts[2];  // for any other: minus its centre times the sum of the codes
  };
};

// The most that 32 k of a panel take when they are unpacked: a byte for each code, and floats for the scales
// and minimums of two sub-blocks.
constexpr int kMostUnpackedGgufBytes = kSubBlock * kLanes + 4 * kVectorBytes;

// c[i * ldc + j] (+)= sum over sub-blocks, in order, of
//                     a.scale * b.scale * dot(a.codes, b.levels) + a.scale * sum(a.codes) * b.minimum,
// where b's scale and minimum include their sub-block's factors.
//
// a         The run's groups, each for all rows: a[group * rows + i].
// unpacked  The run, from GgufTiles::unpack. It is needed only for more than GgufTiles::packed_rows.
// Needs     1 <= rows <= Tiles::int8_rows.
// Exact     The dot product is an exact integer, and b's scales and minimums are exact in fp32. So the bits
// are
//           the same with packed and with unpacked codes.
struct GgufProduct {
  const GgufGroup* a;
  int rows;
  PanelRun b;
  const uint8_t* unpacked;
  float* c;
  int64_t ldc;
  bool accumulate;
  // Unpacked codes are in the cache, so their tile prefetches other weights, from here on. The address moves
  // by `pace` bytes for each four k of each panel.
  const uint8_t* prefetch;
  int64_t pace;
};

struct GgufTiles {
  int packed_rows;  // the most rows for which decoding in registers beats unpacking
  int panels;       // how many the tallest tile takes at once
  // Rounds `groups` x 32 floats for this type, into out[0], out[stride], ...
  void (*quantize)(const float* x, int64_t groups, int type, GgufGroup* out, int64_t stride);
  void (*unpack)(const PanelRun&, uint8_t* out);
  void (*product)(const GgufProduct&);
  // Decodes panels to floats out[panel][k][16], which are exactly those of llama.cpp.
  void (*widen)(const PanelRun&, float* out);
};

}  // namespace catlass::cpu
