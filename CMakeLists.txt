cmake_minimum_required(VERSION 3.19)
project(jaxboost LANGUAGES NONE)

macro(install_without_kernels reason)
  message(WARNING "${reason}: jaxboost is installed without its native kernels and will use plain XLA.")
  return()
endmacro()

if(WIN32 AND NOT DEFINED ENV{CXX})  # CMake would take MSVC, which lacks the vector extensions that the kernels use
  find_program(CMAKE_CXX_COMPILER NAMES g++ clang++)
endif()
include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  install_without_kernels("No GCC or Clang")
endif()
enable_language(CXX)

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0])"
  OUTPUT_VARIABLE JAXLIB_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
file(TO_CMAKE_PATH "${JAXLIB_DIR}/include" XLA_HEADERS)

set(CMAKE_CXX_STANDARD 17)
file(GLOB SOURCES CONFIGURE_DEPENDS csrc/*.cc)
# No fused multiply-add, so that every instruction set rounds alike and grows the same trees.
set(OPTIONS -Wall -Wno-psabi -fwrapv -ffp-contract=off -fno-trapping-math -fno-math-errno)

if(WIN32)
  list(FILTER SOURCES EXCLUDE REGEX "launch.cc$")  # JAX has no CUDA backend on Windows
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")  # it spills AVX registers to a stack that it has not aligned (GCC bug 54412)
    list(APPEND OPTIONS -Wa,-muse-unaligned-vector-move)
  endif()
  # MSVC, and a MinGW without threads or with an old assembler, must not fail the whole installation.
  include(CheckCXXSourceCompiles)
  list(JOIN OPTIONS " " CMAKE_REQUIRED_FLAGS)
  set(CMAKE_REQUIRED_INCLUDES "${XLA_HEADERS}" "${PROJECT_SOURCE_DIR}/csrc")
  check_cxx_source_compiles("#include <predict.cc>\n#include <team.h>\nint main() {}" CAN_BUILD_KERNELS)
  if(NOT CAN_BUILD_KERNELS)
    install_without_kernels("${CMAKE_CXX_COMPILER} cannot build them, and a recent MinGW-w64 or Clang can")
  endif()
endif()

add_library(jaxboost MODULE ${SOURCES})
target_include_directories(jaxboost SYSTEM PRIVATE "${XLA_HEADERS}")
target_compile_options(jaxboost PRIVATE ${OPTIONS})
target_link_libraries(jaxboost PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(jaxboost PROPERTIES PREFIX "lib" CXX_VISIBILITY_PRESET hidden)  # a module is .so on macOS too
if(MINGW)  # Python does not look for the compiler's own DLLs on the PATH
  target_link_options(jaxboost PRIVATE -static)
endif()

# Its own top-level package: a checkout on sys.path would hide anything installed inside jaxboost/.
file(WRITE "${CMAKE_BINARY_DIR}/__init__.py" "\"\"\"Holds jaxboost's compiled kernels.\"\"\"\n")
install(TARGETS jaxboost LIBRARY DESTINATION jaxboost_native)
install(FILES "${CMAKE_BINARY_DIR}/__init__.py" DESTINATION jaxboost_native)
install(FILES csrc/gain.h csrc/hash.h DESTINATION jaxboost_native)  # the CUDA kernels include them at run time
