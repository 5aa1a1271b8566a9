file(GLOB runtime_sources CONFIGURE_DEPENDS runtime/*.cc)
target_sources(alignloss PRIVATE ${runtime_sources})

# The kernels are compiled once per instruction set, each time into a namespace of that name. The
# oldest set is linked first, so its copy of an inline function outside those namespaces is kept.
file(GLOB kernel_sources CONFIGURE_DEPENDS rows/*.cc ../joiner/cpu.cc ../prefix/cpu.cc
     ../losses/cpu.cc ../losses/*/cpu*.cc)
function(add_kernels isa)
  add_library(kernels_${isa} OBJECT ${kernel_sources})
  target_include_directories(kernels_${isa} PRIVATE .. ../../include)
  target_compile_definitions(kernels_${isa} PRIVATE ALIGNLOSS_ISA=${isa})
  target_compile_options(kernels_${isa} PRIVATE -ffp-contract=fast ${ARGN})
  target_sources(alignloss PRIVATE $<TARGET_OBJECTS:kernels_${isa}>)
endfunction()

function(compile_like_kernels target isa)
  foreach(property INCLUDE_DIRECTORIES COMPILE_DEFINITIONS COMPILE_OPTIONS)
    set_property(TARGET ${target} PROPERTY ${property} $<TARGET_PROPERTY:kernels_${isa},${property}>)
  endforeach()
endfunction()

add_kernels(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(avx2 -mavx2 -mfma -mf16c)
  # GCC 12 takes the undefined vectors inside its own AVX-512 intrinsics for mistakes.
  add_kernels(avx512 -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma -mf16c
              "$<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized$<SEMICOLON>-Wno-maybe-uninitialized>")
endif()
