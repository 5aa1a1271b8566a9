# Where Zig differs from the clang that CMake takes it for.
foreach(language C CXX)
  string(APPEND CMAKE_${language}_FLAGS_RELEASE_INIT " -g0 -fomit-frame-pointer")
  if(APPLE)  # It cannot link a bundle. A dynamic library resolves the same symbols.
    set(CMAKE_SHARED_MODULE_CREATE_${language}_FLAGS -shared)
  endif()
endforeach()
foreach(kind SHARED MODULE)
  set(CMAKE_${kind}_LINKER_FLAGS_RELEASE_INIT -s)
endforeach()
if(CMAKE_SYSTEM_NAME STREQUAL Linux)
  set(CMAKE_SHARED_LINKER_FLAGS_INIT "\"-Wl,--version-script=${CMAKE_CURRENT_LIST_DIR}/zig_private.map\"")
endif()
