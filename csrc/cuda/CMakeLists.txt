# The CUDA library, which the plugin loads on demand. At run time it needs only the driver.
set(CMAKE_CUDA_ARCHITECTURES OFF)
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 13)
  message(FATAL_ERROR "CATLASS_CUDA needs nvcc 13 or later, but found ${CMAKE_CUDA_COMPILER_VERSION}")
endif()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cu *.cpp)
add_library(catlass_cuda MODULE ${sources} ../core/dtype.cpp ../ops/embedding.cpp)
set_target_properties(catlass_cuda PROPERTIES
  COMPILE_OPTIONS "" CUDA_STANDARD 20 CUDA_VISIBILITY_PRESET hidden CUDA_RUNTIME_LIBRARY Static)
target_compile_options(catlass_cuda PRIVATE
  $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra $<$<BOOL:${CATLASS_WERROR}>:-Werror>>
  $<$<COMPILE_LANGUAGE:CUDA>:-gencode=arch=compute_90a,code=sm_90a --expt-relaxed-constexpr -lineinfo
    $<$<BOOL:${CATLASS_WERROR}>:-Werror=all-warnings>>)
target_compile_definitions(catlass_cuda PRIVATE CATLASS_VERSION="${PROJECT_VERSION}")
target_include_directories(catlass_cuda PRIVATE ..)
target_include_directories(catlass_cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_options(catlass_cuda PRIVATE
  "LINKER:--version-script=${PROJECT_SOURCE_DIR}/csrc/exports.map" "LINKER:-z,defs")
install(TARGETS catlass_cuda LIBRARY DESTINATION catlass_ep)
