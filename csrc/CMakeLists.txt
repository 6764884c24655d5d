cmake_minimum_required(VERSION 3.24)
project(clkernels LANGUAGES CXX)

set(CLKERNELS_CUDA OFF CACHE STRING "OFF, ON, or EMULATED (on the host, sanitized)")
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
file(GLOB cuda_sources CONFIGURE_DEPENDS cuda/*.cu)

# DLPack's header comes with apache-tvm-ffi, which an isolated build installs, and with torch, which
# is all that an offline machine has. It includes nothing of either.
execute_process(COMMAND ${Python_EXECUTABLE} -c "import sys; print(*sys.path, sep=';', end='')"
                OUTPUT_VARIABLE python_path COMMAND_ERROR_IS_FATAL ANY)
find_path(DLPACK_INCLUDE_DIR dlpack.h REQUIRED NO_DEFAULT_PATH PATHS ${python_path}
          PATH_SUFFIXES tvm_ffi/include/dlpack torch/include/ATen)

pybind11_add_module(_cpu NO_EXTRAS cpu/module.cpp cpu/memory.cpp)
target_include_directories(_cpu SYSTEM PRIVATE ${DLPACK_INCLUDE_DIR})
find_package(OpenMP COMPONENTS CXX)
if(OpenMP_CXX_FOUND AND NOT APPLE)  # on macOS a second OpenMP runtime beside torch's aborts
  target_link_libraries(_cpu PRIVATE OpenMP::OpenMP_CXX)
endif()

function(add_instruction_set name)
  add_library(kernels_${name} OBJECT cpu/kernels.cpp)
  target_compile_definitions(kernels_${name} PRIVATE CLK_ISA=${name})
  target_compile_options(kernels_${name} PRIVATE -fno-math-errno -ffp-contract=fast -Wno-psabi ${ARGN})
  target_link_libraries(_cpu PRIVATE kernels_${name})
endfunction()

add_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_definitions(_cpu PRIVATE CLK_X86)
  add_instruction_set(avx2 -mavx2 -mfma)
  add_instruction_set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma)
endif()

if(CLKERNELS_CUDA STREQUAL "EMULATED")
  set_source_files_properties(${cuda_sources} PROPERTIES LANGUAGE CXX)
  pybind11_add_module(_cuda NO_EXTRAS cuda/module.cpp ${cuda_sources})
  target_compile_options(_cuda PRIVATE -O1 -fsanitize=address,undefined -fno-sanitize=vptr
                                       -fno-sanitize-recover=all -fno-strict-aliasing)
  target_link_options(_cuda PRIVATE -fsanitize=address,undefined)
elseif(CLKERNELS_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
  if(NOT CMAKE_CUDA_COMPILER)
    message(FATAL_ERROR "nvcc was not found, so the CUDA kernels cannot be built")
  endif()
  if(NOT DEFINED ENV{CUDAARCHS} AND NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
    set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90)  # later GPUs compile the PTX of sm_90
  endif()
  enable_language(CUDA)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.1)
    message(FATAL_ERROR "nvcc 12.1 or later is needed: older ones allow only 4 kB of kernel arguments")
  endif()
  pybind11_add_module(_cuda NO_EXTRAS cuda/module.cpp ${cuda_sources})
  set_target_properties(_cuda PROPERTIES CUDA_RUNTIME_LIBRARY Static)
endif()
