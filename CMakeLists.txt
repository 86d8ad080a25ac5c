cmake_minimum_required(VERSION 3.18)
project(catlass_ep VERSION ${SKBUILD_PROJECT_VERSION} LANGUAGES CXX)

option(CATLASS_WERROR "Treat warnings as errors" OFF)
option(CATLASS_OP_RUNNER "Build tests/op_runner.cpp and not the Python module" OFF)
set(CATLASS_SANITIZE "" CACHE STRING "Sanitizers for the plugin library, such as address,undefined")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
# Results are repeatable only if the compiler fuses no multiply and add of its own accord.
add_compile_options(-Wall -Wextra -Wno-psabi -ffp-contract=off -fno-math-errno)
if(CATLASS_WERROR)
  add_compile_options(-Werror)
endif()

# The plugin: kernels, registry and provider. It links neither Python nor onnxruntime.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS csrc/*.cpp)
list(FILTER sources EXCLUDE REGEX "csrc/python/module.cpp$|csrc/cpu/tile/")
add_library(catlass_ep SHARED ${sources})
# Parsing these anew for each file would take a fifth of the build.
target_precompile_headers(catlass_ep PRIVATE <algorithm> <array> <atomic> <cmath> <cstring> <deque> <functional> <map>
  <memory> <mutex> <numeric> <optional> <set> <span> <sstream> <string> <variant> <vector>)
function(add_tiles name)
  target_sources(catlass_ep PRIVATE csrc/cpu/tile/${name}.cpp)
  set_source_files_properties(csrc/cpu/tile/${name}.cpp PROPERTIES COMPILE_OPTIONS "${ARGN}" SKIP_PRECOMPILE_HEADERS ON)
endfunction()
add_tiles(generic/portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_tiles(x86/avx2 ${avx2})
  add_tiles(x86/avx512 ${avx512})
  add_tiles(x86/avxvnni ${avx2})
  add_tiles(x86/avx512vnni ${avx512} -mavx512vnni)
  add_tiles(x86/avx512bf16 ${avx512} -mavx512bf16)
  add_tiles(x86/amx_bands ${avx512})
  add_tiles(x86/amx_plain)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_tiles(arm/neon -march=armv8.2-a+dotprod)
  add_tiles(arm/i8mm -march=armv8.2-a+dotprod+i8mm)
endif()
target_include_directories(catlass_ep PUBLIC csrc)
target_include_directories(catlass_ep SYSTEM PRIVATE csrc/third_party/onnxruntime)
set_source_files_properties(csrc/ep/factory.cpp csrc/python/private_api.cpp csrc/backends/cuda.cpp PROPERTIES
  COMPILE_DEFINITIONS CATLASS_VERSION="${PROJECT_VERSION}")
find_package(Threads REQUIRED)
target_link_libraries(catlass_ep PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
# nodelete: onnxruntime unloads a custom-op library with its SessionOptions, but our static state must stay.
target_link_options(catlass_ep PRIVATE
  "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/csrc/exports.map" "LINKER:-z,nodelete")
if(CATLASS_SANITIZE)
  target_compile_options(catlass_ep PRIVATE -fsanitize=${CATLASS_SANITIZE} -fno-sanitize-recover=all -g1 -O1)
  target_link_options(catlass_ep PRIVATE -fsanitize=${CATLASS_SANITIZE})
endif()

# For instruction sets that this machine lacks: a program that runs ops for the tests, in place of the module.
if(CATLASS_OP_RUNNER)
  set_source_files_properties(csrc/cpu/isa.cpp csrc/cpu/tile/x86/avxvnni.cpp PROPERTIES
    COMPILE_DEFINITIONS CATLASS_AVXVNNI_AS_EVEX)
  add_executable(op_runner tests/op_runner.cpp)
  target_link_libraries(op_runner PRIVATE catlass_ep)
  return()
endif()

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
pybind11_add_module(_native NO_EXTRAS csrc/python/module.cpp)
target_link_libraries(_native PRIVATE catlass_ep)
target_link_options(_native PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/csrc/python/exports.map")
set_target_properties(_native PROPERTIES INSTALL_RPATH "$ORIGIN")

install(TARGETS catlass_ep _native LIBRARY DESTINATION catlass_ep)
install(FILES csrc/include/catlass_kernel.h DESTINATION catlass_ep/include)
