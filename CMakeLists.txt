cmake_minimum_required(VERSION 3.20)
project(tierline LANGUAGES CXX)

option(TIERLINE_WERROR "Treat compiler warnings as errors" OFF)
set(TIERLINE_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")
set(TIERLINE_WIDEST 512 CACHE STRING "Kernels with wider vectors are left out: 0, 256 or 512 bits")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
find_package(Threads REQUIRED)

add_library(options INTERFACE)
target_include_directories(options INTERFACE csrc)
# Exactness: the compiler may neither fuse nor reorder floating-point operations.
target_compile_options(options INTERFACE -ffp-contract=off -fno-fast-math -fno-math-errno)
target_compile_options(options INTERFACE -Wall -Wextra -Wshadow $<$<BOOL:${TIERLINE_WERROR}>:-Werror>)
if(TIERLINE_SANITIZE)
  target_compile_options(options INTERFACE -fsanitize=${TIERLINE_SANITIZE} -fno-sanitize-recover=all)
  target_link_options(options INTERFACE -fsanitize=${TIERLINE_SANITIZE})
endif()

add_library(executor STATIC
  csrc/checks.cpp
  csrc/coded_packing.cpp
  csrc/exchanger.cpp
  csrc/executor.cpp
  csrc/mpi_transport.cpp
  csrc/operation.cpp
  csrc/packing.cpp
  csrc/probe.cpp
  csrc/program.cpp
  csrc/sampler.cpp
  csrc/targets.cpp
  csrc/thread_pool.cpp
  csrc/value.cpp
  csrc/workspace.cpp)
target_link_libraries(executor PUBLIC options Threads::Threads)

# Operations register themselves, so a static library would drop them as unused.
file(GLOB operation_sources CONFIGURE_DEPENDS csrc/ops/*.cpp)
add_library(operations OBJECT ${operation_sources})
target_link_libraries(operations PUBLIC executor)

# Compiles one table of kernels against the headers csrc/simd/<simd>.h and <simd>_dot.h, with the
# compiler flags that follow.
function(add_kernels kind name simd)
  set(table ${name}_${kind}_kernels)
  add_library(${table} OBJECT csrc/kernels/${kind}_target.cpp)
  target_link_libraries(${table} PRIVATE options)
  target_compile_options(${table} PRIVATE ${ARGN})
  target_compile_definitions(${table} PRIVATE
    TIERLINE_SIMD_HEADER="simd/${simd}.h" TIERLINE_DOT_HEADER="simd/${simd}_dot.h" TIERLINE_TABLE=${table})
  target_sources(executor PRIVATE $<TARGET_OBJECTS:${table}>)
endfunction()

function(add_kernel_target name)
  add_kernels(float ${name} ${name} ${ARGN})
  add_kernels(integer ${name} ${name} ${ARGN})
endfunction()

# The reference needs no speed, and unrolling it would double the build time.
add_kernel_target(scalar $<$<CONFIG:Release>:-O1>)
set_source_files_properties(csrc/targets.cpp PROPERTIES COMPILE_DEFINITIONS TIERLINE_WIDEST=${TIERLINE_WIDEST})
if(TIERLINE_WIDEST AND CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw)
  add_kernel_target(avx2 ${avx2})
  if(TIERLINE_WIDEST EQUAL 512)
    add_kernel_target(avx512 ${avx512})
    add_kernels(integer avx512_vnni avx512 ${avx512} -mavx512vnni)
  endif()
elseif(TIERLINE_WIDEST AND CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernel_target(neon)
  add_kernels(integer neon_dot neon -march=armv8.2-a+dotprod)
  add_kernels(integer neon_i8mm neon -march=armv8.2-a+dotprod+i8mm)
endif()

if(SKBUILD)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_kernels NB_SUPPRESS_WARNINGS csrc/bindings.cpp)
  target_link_libraries(_kernels PRIVATE operations)
  install(TARGETS _kernels LIBRARY DESTINATION tierline/backends/native)
else()
  file(GLOB test_sources CONFIGURE_DEPENDS csrc/tests/*.cpp)
  add_executable(native_tests ${test_sources})
  target_link_libraries(native_tests PRIVATE operations)
  # The extension is built without these, so a missing include still shows.
  foreach(target executor operations native_tests)
    target_precompile_headers(${target} PRIVATE
      <algorithm> <atomic> <chrono> <cmath> <functional> <map> <memory> <mutex> <random> <span>
      <string> <thread> <variant> <vector>)
  endforeach()
endif()
