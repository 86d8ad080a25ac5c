// Shell patterns, which Windows has no function for.
#pragma once

#include <string_view>

namespace catlass {

// `*` is any text, `?` one character, `[a-c]` one of these and `[!a-c]` any other. A backslash escapes.
bool glob_matches(std::string_view pattern, std::string_view text);

}  // namespace catlass
