// What this machine can do at best, measured.
#pragma once

#include "cpu/tile/tiles.h"

namespace catlass::cpu {

struct Limits {
  double read_gb_per_s;
  double int8_gop_per_s;
  double fp32_gflop_per_s;
};

// Takes a second or two and 512 MiB, on threads of its own.
Limits measure_limits(const Tiles& tiles, int threads);

}  // namespace catlass::cpu
