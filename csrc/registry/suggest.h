#pragma once

#include <string>
#include <vector>

namespace catlass {

// The end of an error message: the nearest valid word if one is near, then all of them.
// `also` holds further guesses that are not worth listing.
std::string suggest(const std::string& typed, const std::vector<std::string>& valid,
                    std::vector<std::string> also = {});

}  // namespace catlass
