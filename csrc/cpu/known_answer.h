#pragma once

#include "cpu/tile/tiles.h"

namespace catlass::cpu {

// Runs each kind of product on extreme integers, whose results are exact in fp32.
bool gives_known_answers(const Tiles& tiles);

}  // namespace catlass::cpu
