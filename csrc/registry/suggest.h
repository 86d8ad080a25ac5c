#pragma once

#include <string>
#include <vector>

namespace catlass {

// The end of an error message: the nearest valid word if one is near, then all of them.
std::string suggest(const std::string& typed, const std::vector<std::string>& valid);

}  // namespace catlass
