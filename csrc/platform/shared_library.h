// Libraries that are loaded while the program runs. None is ever unloaded.
#pragma once

#include <string>

namespace catlass {

class SharedLibrary {
 public:
  // It searches no folder for the file. It fails with the system's reason.
  explicit SharedLibrary(const std::string& absolute_path);

  // Null if it has no such symbol.
  void* find(const char* symbol) const;

 private:
  void* handle_;
};

// Whether the process has loaded a library with this text in its file's name.
bool has_loaded_library(std::string_view part);

}  // namespace catlass
