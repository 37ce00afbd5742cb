ucm_module(_copy ucm/transfer module.cpp engine.cpp hashed.cpp rows.cpp)
target_include_directories(_copy SYSTEM PRIVATE "${xxhash_dir}")
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set_source_files_properties(hashed.cpp PROPERTIES COMPILE_OPTIONS -mavx2)
endif()

# The kernels are compiled when a server starts, so the wheel carries their source.
install(FILES buffer.h kernels.cu DESTINATION ucm/transfer/cuda/src COMPONENT _copy)
