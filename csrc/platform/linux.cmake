set(system_sources linux.cpp posix.cpp)
set(system_libraries ${CMAKE_DL_LIBS})
# nodelete: onnxruntime unloads a custom-op library with its SessionOptions.
set(plugin_link_options "LINKER:--version-script=${CMAKE_CURRENT_LIST_DIR}/plugin.map" "LINKER:-z,nodelete")
set(module_link_options "LINKER:--version-script=${CMAKE_CURRENT_LIST_DIR}/module.map")
set(module_rpath "$ORIGIN")
