// The edge of onnxruntime's C API: statuses, exceptions and ownership.
//
// The API table is passed around and never stored globally, because onnxruntime-genai may bring a second
// copy of onnxruntime into the process.
#pragma once

#include <onnxruntime_c_api.h>

#include <memory>
#include <new>
#include <string>

#include "backends/backend.h"
#include "platform/export.h"

namespace catlass::ep {

constexpr uint32_t kApiVersion = 24;
constexpr const char* kProviderName = "CatlassExecutionProvider";

// Throws a failed status as an exception.
inline void check(const OrtApi& api, OrtStatus* status) {
  if (!status) return;
  const std::string message = api.GetErrorMessage(status);
  api.ReleaseStatus(status);
  throw std::runtime_error(message);
}

// For calls whose failure only means "there is none".
inline bool succeeded(const OrtApi& api, OrtStatus* status) {
  if (status) api.ReleaseStatus(status);
  return !status;
}

// Runs a callback's body and turns its exception into a status that starts with `where`. The code is always
// ORT_INVALID_ARGUMENT, because after some others onnxruntime quietly retries on the CPU provider. `where`
// must exist already, or be filled in by the body, since making a string can itself throw.
template <class Where, class Body>
OrtStatus* guard(const OrtApi& api, const Where& where, Body body) noexcept {
  try {
    try {
      body();
      return nullptr;
    } catch (const std::bad_alloc&) {
      return api.CreateStatus(ORT_INVALID_ARGUMENT, concat(where, ": out of memory").c_str());
    } catch (const std::exception& error) {
      return api.CreateStatus(ORT_INVALID_ARGUMENT, concat(where, ": ", error.what()).c_str());
    }
  } catch (...) {
    return api.CreateStatus(ORT_INVALID_ARGUMENT, "catlass_ep failed, and could not build its message");
  }
}

template <class T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

// Calls a function that returns a new object through its last parameter.
template <class T, class Make, class... Arguments>
Owned<T> create(const OrtApi& api, void (*release)(T*), Make make, Arguments... arguments) {
  T* made = nullptr;
  check(api, make(arguments..., &made));
  return {made, release};
}

}  // namespace catlass::ep
