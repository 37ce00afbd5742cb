add_library(ucm_store STATIC
  clock.cpp disk.cpp disk_upkeep.cpp eraser.cpp files.cpp format.cpp hash.cpp hash_avx2.cpp held_pages.cpp
  host.cpp inspect.cpp local_tiers.cpp staging.cpp survey.cpp table.cpp table_declines.cpp
  pin_budget.cpp table_handover.cpp
  table_lives.cpp table_recovery.cpp table_slabs.cpp upgrade.cpp watch.cpp workers.cpp write_behind.cpp)
ucm_strict(ucm_store)
target_include_directories(ucm_store SYSTEM PRIVATE "${xxhash_dir}")
target_link_libraries(ucm_store PUBLIC ucm_policy)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set_source_files_properties(hash_avx2.cpp PROPERTIES COMPILE_OPTIONS -mavx2)
endif()

ucm_module(_core ucm/store bind_pages.cpp bind_tiers.cpp bind_watch.cpp)
target_link_libraries(_core PRIVATE ucm_store)
