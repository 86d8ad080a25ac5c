set(system_sources macos.cpp posix.cpp)
set(module_link_options "LINKER:-undefined,dynamic_lookup")
set(module_rpath "@loader_path")
