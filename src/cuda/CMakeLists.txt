# The tests build the same sources for the host, so the list is set with or without nvcc.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc *.cu ../joiner/*.cu ../losses/cuda.cc ../losses/*.cu)
set(ALIGNLOSS_CUDA_SOURCES ${sources} PARENT_SCOPE)

if(NOT TARGET CUDA::cudart_static)
  return()
endif()

add_library(alignloss_cuda SHARED ${sources})
target_include_directories(alignloss_cuda PRIVATE .. ../../include)
# The static runtime loads without a driver. Hooks that call CUDA themselves link it too.
target_link_libraries(alignloss_cuda PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})
set_target_properties(alignloss_cuda PROPERTIES
  CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static CUDA_VISIBILITY_PRESET hidden)
# Where warnings are errors, as in `make test`, a kernel that spills registers fails the build.
target_compile_options(alignloss_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:--ftz=true;-Xptxas=--warn-on-spills,--warn-on-local-memory-usage>")
install(TARGETS alignloss_cuda DESTINATION alignloss)
