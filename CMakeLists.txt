cmake_minimum_required(VERSION 3.21)
project(ucm LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Threads REQUIRED)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(
  COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

# xxHash is compiled in from its header, so the result needs no library at run time.
find_path(xxhash_dir xxhash.h NO_CACHE)
if(NOT xxhash_dir)
  message(FATAL_ERROR "Building ucm needs xxhash.h, from xxHash 0.8 or newer. Install it with "
    "`apt-get install libxxhash-dev`, `dnf install xxhash-devel` or `conda install xxhash`.")
endif()

function(ucm_strict target)
  target_compile_options(${target} PRIVATE -Wall -Wextra -Werror)
  target_include_directories(${target} PRIVATE "${PROJECT_SOURCE_DIR}/csrc")
  target_link_libraries(${target} PRIVATE Threads::Threads)
endfunction()

# ucm_module(NAME FOLDER SOURCES...) builds the extension FOLDER/NAME of the package.
function(ucm_module name folder)
  nanobind_add_module(${name} STABLE_ABI NB_SUPPRESS_WARNINGS NOMINSIZE ${ARGN})
  ucm_strict(${name})
  install(TARGETS ${name} LIBRARY DESTINATION ${folder} COMPONENT ${name})
endfunction()

add_subdirectory(csrc/policy)
add_subdirectory(csrc/store)
add_subdirectory(csrc/transfer)
ucm_module(_ballot ucm/integration/sglang csrc/ballot/ballot.cpp)
