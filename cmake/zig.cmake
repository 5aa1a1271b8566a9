# A toolchain file for the clang in Zig, which brings each system's headers and libraries.
# In the environment, ALIGNLOSS_ZIG is Zig's folder, and ALIGNLOSS_TARGET one of its targets.
set(target $ENV{ALIGNLOSS_TARGET})
string(REGEX MATCH "^[^-]+" CMAKE_SYSTEM_PROCESSOR ${target})
if(target MATCHES "-windows")
  set(CMAKE_SYSTEM_NAME Windows)
elseif(target MATCHES "-macos")
  set(CMAKE_SYSTEM_NAME Darwin)
else()
  set(CMAKE_SYSTEM_NAME Linux)
endif()

find_program(zig zig PATHS ENV ALIGNLOSS_ZIG NO_DEFAULT_PATH NO_CACHE REQUIRED)
# Zig spends minutes on compiling its runtime for each set of these, so CMake's trials get them too.
set(flags -target ${target} -O3 -g0 -s -fPIC -fomit-frame-pointer)
set(CMAKE_C_COMPILER ${zig} cc ${flags})
set(CMAKE_CXX_COMPILER ${zig} c++ ${flags})
set(CMAKE_USER_MAKE_RULES_OVERRIDE ${CMAKE_CURRENT_LIST_DIR}/zig_rules.cmake)

# The machine may have no other tool, so each library is linked just as it will be installed.
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
set(CMAKE_STRIP "" CACHE FILEPATH "")
# CMake insists on having these, but never runs them.
set(CMAKE_RC_COMPILER ${zig} CACHE FILEPATH "")
set(CMAKE_INSTALL_NAME_TOOL ${zig} CACHE FILEPATH "")
