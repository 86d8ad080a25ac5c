#include "registry/kernel_library.h"

#include <algorithm>
#include <filesystem>
#include <mutex>
#include <set>
#include <utility>

#include "core/error.h"
#include "platform/system.h"

namespace catlass {
namespace {

constexpr const char* kPermission = "CATLASS_EP_KERNEL_LIBRARY";
constexpr size_t kMostKernels = 4096;

std::mutex mutex;
std::set<std::string> vouched;

// Empty if there is no such file.
std::string real_path(const std::string& path) {
  std::error_code error;
  return os::text_of(std::filesystem::canonical(os::path_of(path), error));
}

// onnxruntime-genai hands us the options in a folder's genai_config.json just as it does its caller's.
bool comes_from_caller(const std::string& file) {
  if (!os::has_loaded_library("genai")) return true;
  if (real_path(os::environment_variable(kPermission)) == file) return true;
  const std::lock_guard lock(mutex);
  return vouched.contains(file);
}

// Touching a mapped page past the end of its file would kill the process.
void check_is_whole(const std::filesystem::path& path) {
  std::error_code error;
  const uintmax_t size = std::filesystem::file_size(path, error);
  if (error) fail(error.message());
  if (const int64_t needed = os::mapped_library_bytes(path); std::cmp_less(size, needed))
    fail("it is cut short: it has ", size, " bytes, but needs ", needed, "; build or copy it again");
}

void check_list(std::span<const CatlassKernel> kernels) {
  std::set<std::pair<std::string_view, std::string_view>> seen;
  for (const CatlassKernel& kernel : kernels) {
    if (!kernel.op_type || !kernel.name || !kernel.run)
      fail("its kernel number ", seen.size(), " lacks an op type, a name or the function run");
    const std::string_view name = kernel.name;
    if (name.empty() ||
        !std::ranges::all_of(name, [](char c) { return c == '_' || (c > 0 && std::isalnum(c)); }))
      fail("a kernel's name is '", name, "', but may hold only letters, digits and underscores");
    if (!seen.emplace(kernel.op_type, name).second) fail("it lists '", name, "' twice for ", kernel.op_type);
  }
}

}  // namespace

void vouch_for_kernel_library(const std::string& path) {
  const std::lock_guard lock(mutex);
  vouched.insert(real_path(path));
}

std::span<const CatlassKernel> load_kernel_library(const std::string& path) {
  const std::string file = real_path(path);
  if (file.empty()) fail("there is no such file");
  if (!comes_from_caller(file)) {
    fail(
        "under onnxruntime-genai a model's folder could have set this option; if you did, also set the "
        "environment variable ",
        kPermission, " to the same path");
  }
  check_is_whole(os::path_of(file));
  const auto entry = reinterpret_cast<decltype(&catlass_kernels)>(
      os::find_symbol(os::load_library(os::path_of(file)), "catlass_kernels"));
  if (!entry)
    fail("it has no function catlass_kernels; define that with CATLASS_KERNELS of catlass_kernel.h");
  const CatlassKernels* list = entry();
  if (list && list->version != CATLASS_KERNEL_VERSION) {
    fail("it was built with version ", list->version, " of catlass_kernel.h, but this release needs version ",
         CATLASS_KERNEL_VERSION, "; build it again");
  }
  if (!list || !list->kernels || list->count < 1 || list->count > kMostKernels)
    fail("it must list from 1 to ", kMostKernels, " kernels");
  check_list({list->kernels, list->count});
  return {list->kernels, list->count};
}

}  // namespace catlass
