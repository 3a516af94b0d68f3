cmake_minimum_required(VERSION 3.18)
project(jaxboost LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER OR WIN32)
  message(WARNING "No GCC or Clang: jaxboost is installed without its native kernels and will use plain XLA.")
  return()
endif()
enable_language(CXX)

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0])"
  OUTPUT_VARIABLE JAXLIB_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

file(GLOB SOURCES CONFIGURE_DEPENDS csrc/*.cc)
add_library(jaxboost MODULE ${SOURCES})
target_include_directories(jaxboost SYSTEM PRIVATE "${JAXLIB_DIR}/include")
target_link_libraries(jaxboost PRIVATE ${CMAKE_DL_LIBS})
target_compile_features(jaxboost PRIVATE cxx_std_17)
# No fused multiply-add, so that every instruction set rounds alike and grows the same trees.
target_compile_options(jaxboost PRIVATE -Wall -Wno-psabi -fwrapv -ffp-contract=off -fno-trapping-math -fno-math-errno)
set_target_properties(jaxboost PROPERTIES SUFFIX ".so" CXX_VISIBILITY_PRESET hidden)

# Its own top-level package: a checkout on sys.path would hide anything installed inside jaxboost/.
file(WRITE "${CMAKE_BINARY_DIR}/__init__.py" "\"\"\"Holds jaxboost's compiled kernels.\"\"\"\n")
install(TARGETS jaxboost LIBRARY DESTINATION jaxboost_native)
install(FILES "${CMAKE_BINARY_DIR}/__init__.py" DESTINATION jaxboost_native)
