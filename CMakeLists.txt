cmake_minimum_required(VERSION 3.26)
project(xipc LANGUAGES C)

find_package(Python REQUIRED COMPONENTS Interpreter Development.SABIModule)
find_package(Threads REQUIRED)

Python_add_library(ext MODULE USE_SABI 3.11 WITH_SOABI
  src/xipc/_native/module.c
  src/xipc/_native/cell.c
  src/xipc/_native/guard.c
  src/xipc/_native/strided.c
  src/xipc/_native/dlpack.c)
set_target_properties(ext PROPERTIES C_STANDARD 11 C_VISIBILITY_PRESET hidden)
target_compile_options(ext PRIVATE -Wall -Wextra -Wno-unused-parameter)
target_link_libraries(ext PRIVATE Threads::Threads)
install(TARGETS ext DESTINATION xipc/_native)
