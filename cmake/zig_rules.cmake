# Where Zig differs from the clang that CMake takes it for.
if(APPLE)  # It cannot link a bundle. A dynamic library resolves the same symbols.
  set(CMAKE_SHARED_MODULE_CREATE_C_FLAGS -shared)
endif()
if(CMAKE_SYSTEM_NAME STREQUAL Linux)
  set(CMAKE_SHARED_LINKER_FLAGS_INIT "\"-Wl,--version-script=${CMAKE_CURRENT_LIST_DIR}/zig_private.map\"")
endif()
