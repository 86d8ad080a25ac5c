// The errors that cross layers. ep/ turns them into onnxruntime statuses and adds the node's name.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace catlass {

// The model, an option or a run-time value is wrong.
struct InvalidArgument : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The node may be legal, but it is not ours to run. The message is the reason.
struct Declined : std::runtime_error {
  using std::runtime_error::runtime_error;
};

template <class... Pieces>
std::string concat(const Pieces&... pieces) {
  std::ostringstream text;
  (text << ... << pieces);
  return text.str();
}

template <class Items>
std::string join(const Items& items, const char* separator = ", ") {
  std::ostringstream text;
  const char* before = "";
  for (const auto& item : items) {
    text << before << item;
    before = separator;
  }
  return text.str();
}

template <class... Pieces>
[[noreturn]] void fail(const Pieces&... pieces) {
  throw InvalidArgument(concat(pieces...));
}

template <class... Pieces>
[[noreturn]] void decline(const Pieces&... pieces) {
  throw Declined(concat(pieces...));
}

}  // namespace catlass
