cmake_minimum_required(VERSION 3.18...3.30)
project(fe_fast LANGUAGES NONE)

option(FE_FAST_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
  find_package(Python COMPONENTS Interpreter Development.Module)
endif()
if(MSVC OR NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR NOT Python_FOUND)
  message(WARNING "fe_fast needs GCC or Clang and Python's headers for its C++ kernels. "
                  "Installing without them: the slower torch backend will run.")
  return()
endif()
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS csrc/*.cpp)

# Build one module per instruction set, so that the linker cannot merge inline functions compiled for different ones.
function(add_kernels instruction_set)
  set(target _cpu_${instruction_set})
  nanobind_add_module(${target} NB_STATIC NOMINSIZE NOSTRIP ${sources})
  target_compile_definitions(${target} PRIVATE MODULE_NAME=${target} fe=fe_${instruction_set})
  target_compile_options(${target} PRIVATE -Wall -Wextra -ffp-contract=fast -fno-math-errno -fopenmp-simd ${ARGN})
  if(FE_FAST_SANITIZE)
    target_compile_options(${target} PRIVATE -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
    target_link_options(${target} PRIVATE -fsanitize=address,undefined)
  endif()
  install(TARGETS ${target} LIBRARY DESTINATION fe_fast/backends)
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(avx2 -mavx2 -mfma)
  add_kernels(avx512 -mavx512f -mavx512dq -mavx512vl -mavx512bw -mfma)
endif()
