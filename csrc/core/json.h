// Just enough JSON writing to describe the library to Python.
#pragma once

#include <cstdio>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/error.h"

namespace catlass::json {

inline std::string quote(std::string_view text) {
  std::string quoted = "\"";
  for (const char letter : text) {
    if (letter == '"' || letter == '\\' || static_cast<unsigned char>(letter) < 0x20) {
      char escape[8];
      std::snprintf(escape, sizeof escape, "\\u%04x", static_cast<unsigned char>(letter));
      quoted += escape;
    } else {
      quoted += letter;
    }
  }
  return quoted + '"';
}

inline std::string boolean(bool value) { return value ? "true" : "false"; }

// `write` turns an item into JSON.
template <class Items, class Write>
std::string array(const Items& items, Write write) {
  std::vector<std::string> written;
  for (const auto& item : items) written.push_back(write(item));
  return concat('[', join(written), ']');
}

// The values are JSON already.
inline std::string object(const std::vector<std::pair<std::string, std::string>>& fields) {
  std::vector<std::string> written;
  for (const auto& [key, value] : fields) written.push_back(concat(quote(key), ": ", value));
  return concat('{', join(written), '}');
}

}  // namespace catlass::json
