# Times Fourge's CPU kernels beside an installed ggml; docs/cpu.md has the commands.
cmake_minimum_required(VERSION 3.25)
project(fourge_bench_ggml LANGUAGES C CXX)

set(CMAKE_BUILD_TYPE Release)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(FOURGE_CUDA off CACHE STRING "")
add_subdirectory(../.. fourge EXCLUDE_FROM_ALL)
find_package(ggml REQUIRED)

add_executable(bench_ggml fourge_layer.cpp ggml_layer.cpp main.cpp)
target_compile_options(bench_ggml PRIVATE -Wall -Wextra)
target_link_libraries(bench_ggml PRIVATE fourge ggml::ggml)
