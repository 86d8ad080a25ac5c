#include "registry/gpu.h"

#include <dlfcn.h>
#include <unistd.h>

#include <cstdlib>

namespace catlass {
namespace {

std::string library_path() {
  if (const char* given = std::getenv("CATLASS_EP_CUDA_LIBRARY"); given && *given) return given;
  Dl_info self = {};
  dladdr(reinterpret_cast<void*>(&library_path), &self);
  const std::string plugin = self.dli_fname ? self.dli_fname : "";
  return plugin.substr(0, plugin.rfind('/') + 1) + "libcatlass_cuda.so";
}

const Gpu& load() {
  const std::string path = library_path();
  if (!has_cuda_library()) {
    fail("backend=cuda needs ", path,
         ", which is missing; build it with `pip install . -Ccmake.define.CATLASS_CUDA=ON`");
  }
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* open = library ? dlsym(library, "catlass_cuda_open") : nullptr;
  if (!open) fail("backend=cuda cannot load its library: ", dlerror());
  return *reinterpret_cast<decltype(&catlass_cuda_open)>(open)(CATLASS_VERSION);
}

}  // namespace

bool has_cuda_library() { return access(library_path().c_str(), F_OK) == 0; }

const Gpu& gpu() {
  static const Gpu& loaded = load();
  return loaded;
}

}  // namespace catlass
