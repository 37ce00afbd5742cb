add_library(ucm_policy STATIC policy.cpp rebuild.cpp model.cpp)
ucm_strict(ucm_policy)
