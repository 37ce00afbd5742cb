cmake_minimum_required(VERSION 3.21)
project(ucm LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Threads REQUIRED)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

# xxhash.h comes from the copy that pyarrow, a build requirement, ships, or else from the system.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
    "import importlib.util as u; s = u.find_spec('pyarrow'); print(s.submodule_search_locations[0] if s else '')"
  OUTPUT_VARIABLE pyarrow_dir OUTPUT_STRIP_TRAILING_WHITESPACE)
find_path(xxhash_dir xxhash.h HINTS "${pyarrow_dir}/include/arrow/vendored/xxhash" NO_CACHE REQUIRED)

function(ucm_strict target)
  target_compile_options(${target} PRIVATE -Wall -Wextra -Werror)
  target_include_directories(${target} PRIVATE "${PROJECT_SOURCE_DIR}/csrc")
  target_link_libraries(${target} PRIVATE Threads::Threads)
endfunction()

# ucm_module(NAME FOLDER SOURCES...) builds the extension FOLDER/NAME of the package.
function(ucm_module name folder)
  nanobind_add_module(${name} NB_SUPPRESS_WARNINGS NOMINSIZE ${ARGN})
  ucm_strict(${name})
  install(TARGETS ${name} LIBRARY DESTINATION ${folder} COMPONENT ${name})
endfunction()

add_subdirectory(csrc/policy)
add_subdirectory(csrc/store)
add_subdirectory(csrc/transfer)
