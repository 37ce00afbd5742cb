add_library(ucm_store STATIC
  format.cpp hash.cpp hash_avx2.cpp inspect.cpp local_tiers.cpp watch.cpp
  os/clock.cpp os/files.cpp os/read_queue.cpp os/workers.cpp
  index/eraser.cpp index/index.cpp index/retention.cpp index/room.cpp index/shrink.cpp
  index/slabs.cpp index/table.cpp
  host/host.cpp host/pages.cpp host/pin_budget.cpp host/upgrade.cpp
  disk/disk.cpp disk/held_pages.cpp disk/staging.cpp disk/survey.cpp disk/upkeep.cpp
  disk/write_behind.cpp)
ucm_strict(ucm_store)
target_include_directories(ucm_store SYSTEM PRIVATE "${xxhash_dir}")
target_link_libraries(ucm_store PUBLIC ucm_policy)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set_source_files_properties(hash_avx2.cpp PROPERTIES COMPILE_OPTIONS -mavx2)
endif()

ucm_module(_core ucm/store bind/pages.cpp bind/tiers.cpp)
target_link_libraries(_core PRIVATE ucm_store)
