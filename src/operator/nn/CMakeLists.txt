# Found without importing it, which would need an old NumPy.
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
          "import importlib.util as u; s = u.find_spec('mxnet'); s and print(*s.submodule_search_locations)"
  OUTPUT_VARIABLE mxnet_dir OUTPUT_STRIP_TRAILING_WHITESPACE)
if(NOT EXISTS "${mxnet_dir}/include/mxnet/op_attr_types.h")
  message(STATUS "MXNet's headers were not found, so its operator is not built")
  return()
endif()

include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__GLIBCXX__ string has_libstdcxx)
if(NOT has_libstdcxx)
  message(STATUS "MXNet passes libstdc++'s types, which this compiler lacks, so its operator is not built")
  return()
endif()

add_library(mxnet SHARED IMPORTED GLOBAL)
set_target_properties(mxnet PROPERTIES IMPORTED_LOCATION ${mxnet_dir}/libmxnet.so IMPORTED_NO_SONAME ON)
target_include_directories(mxnet INTERFACE ${mxnet_dir}/include)
# The wheel was built with the old string layout.
target_compile_definitions(mxnet INTERFACE _GLIBCXX_USE_CXX11_ABI=0 MSHADOW_USE_CBLAS=0
                           MSHADOW_USE_MKL=0 MSHADOW_USE_CUDA=0 MSHADOW_USE_F16C=0 MSHADOW_USE_SSE=0)

add_library(alignloss_mxnet MODULE ctc_loss.cc ctc_loss_cpu.cc register.cc)
target_include_directories(alignloss_mxnet PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(alignloss_mxnet PRIVATE alignloss mxnet)
if(TARGET alignloss_cuda)
  target_sources(alignloss_mxnet PRIVATE ctc_loss_gpu.cc)
  target_link_libraries(alignloss_mxnet PRIVATE CUDA::cudart_static)
endif()
install(TARGETS alignloss_mxnet DESTINATION alignloss)
