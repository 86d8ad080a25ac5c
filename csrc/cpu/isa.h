// Which instruction sets this build and this CPU have.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "cpu/tile/tiles.h"

namespace catlass::cpu {

// The instruction sets that can run here, slowest first.
std::vector<std::string> available_isas();

// Resolves "auto" to the fastest. Fails, listing the valid names, for one that cannot run here.
std::string resolve_isa(std::string_view name);

// The microkernels of a resolved name. They pass a known-answer check before they are first handed out.
const Tiles& tiles_for(std::string_view isa);

}  // namespace catlass::cpu
