# Sets CMAKE_CUDA_ARCHITECTURES to the default for `nvcc_version`: device code for each generation,
# and PTX for newer ones. A driver older than the compiler refuses that PTX. It sets `skips_hopper`
# if the build is for a machine with other cards alone.

# Device code also runs on later cards of its generation, but not on Jetson's.
set(architectures 80 87 89 90)
# We refuse CUDA 12's code on later cards; see docs/vendor_faults.md.
if(nvcc_version VERSION_GREATER_EQUAL 13)
  list(APPEND architectures 100 110 120)
endif()
if(NOT CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
  list(REMOVE_ITEM architectures 87 110)
endif()

# An editable install stays on this machine, so it needs code only for the cards that are in it.
if(SKBUILD_STATE STREQUAL "editable")
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE cards ERROR_QUIET)
  string(REPLACE "\n" ";" cards "${cards}")
  list(FILTER cards INCLUDE REGEX "^[0-9]+\\.[0-9]$")
  list(TRANSFORM cards REPLACE "(.*)\\.(.)" "^\\1[0-\\2]$")  # The architectures that a card runs.
  set(needed "")
  foreach(pattern IN LISTS cards)
    set(suitable ${architectures})
    list(FILTER suitable INCLUDE REGEX "${pattern}")
    list(POP_BACK suitable newest)
    list(APPEND needed ${newest})
  endforeach()
  if(needed)
    list(REMOVE_DUPLICATES needed)
    list(SORT needed COMPARE NATURAL)
    set(architectures ${needed})
    if(NOT 90 IN_LIST needed)
      set(skips_hopper TRUE)
    endif()
  else()
    list(REMOVE_ITEM architectures 89)  # Ada also runs sm_80's code, and this saves minutes.
  endif()
endif()

list(POP_FRONT architectures oldest)  # With no suffix, it gets PTX too.
list(TRANSFORM architectures APPEND -real)
set(CMAKE_CUDA_ARCHITECTURES ${oldest} ${architectures})
message(STATUS "CUDA architectures: ${CMAKE_CUDA_ARCHITECTURES}")
if(skips_hopper)
  message(STATUS "Hopper's own kernels are left out")
endif()
