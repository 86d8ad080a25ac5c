#include "platform/shared_library.h"

#include <dlfcn.h>
#include <link.h>

#include "core/error.h"

namespace catlass {

SharedLibrary::SharedLibrary(const std::string& absolute_path)
    : handle_(dlopen(absolute_path.c_str(), RTLD_NOW | RTLD_LOCAL)) {
  if (!handle_) fail(dlerror());
}

void* SharedLibrary::find(const char* symbol) const { return dlsym(handle_, symbol); }

bool has_loaded_library(std::string_view part) {
  const auto matches = [](dl_phdr_info* library, size_t, void* wanted) -> int {
    const std::string_view path = library->dlpi_name;
    return path.find(*static_cast<std::string_view*>(wanted), path.rfind('/') + 1) != path.npos;
  };
  return dl_iterate_phdr(matches, &part);
}

}  // namespace catlass
