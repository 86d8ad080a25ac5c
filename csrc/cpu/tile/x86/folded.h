#pragma once

#include "cpu/tile/linear_tiles.h"

namespace catlass::cpu {

extern const FoldedTiles kAvx512VnniFoldedTiles;

}  // namespace catlass::cpu
