add_library(fourge_planning OBJECT cost.cpp plan.cpp routes.cpp moe/cost.cpp moe/input.cpp moe/plan.cpp)
target_link_libraries(fourge_planning PRIVATE fourge_settings)

if(NOT FOURGE_GENERAL_ARCHITECTURES)
  target_sources(fourge PRIVATE absent.cpp)
  return()
endif()

function(fourge_add_kernels name architectures)
  add_library(${name} OBJECT ${ARGN})
  set_target_properties(${name} PROPERTIES CUDA_ARCHITECTURES "${architectures}" CUDA_VISIBILITY_PRESET hidden)
  target_compile_options(${name} PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr -Xfatbin=-compress-all>)
  target_include_directories(${name} SYSTEM PRIVATE ${FOURGE_CUTLASS_INCLUDE})
  target_link_libraries(${name} PRIVATE fourge_settings CUDA::cudart_static)
  target_link_libraries(fourge PRIVATE ${name})
endfunction()

fourge_add_kernels(fourge_general "${FOURGE_GENERAL_ARCHITECTURES}"
  rows/norm.cu rows/quantize.cu universal/product.cu rows/scales.cu sm80/bf16.cu sm80/fp16.cu
  sm80/moe_bf16.cu sm80/moe_fp16.cu moe/combine.cu moe/dispatch.cu route.cu)
if(FOURGE_HOPPER)
  fourge_add_kernels(fourge_hopper 90a-real sm90/bf16.cu sm90/fp16.cu sm90/fp8.cu sm90/host.cpp
    sm90/grouped/bf16.cu sm90/grouped/fp16.cu sm90/grouped/fp8.cu)
endif()

target_sources(fourge PRIVATE backend.cpp runtime.cpp moe/moe.cpp)
target_link_libraries(fourge PRIVATE fourge_planning)
target_compile_definitions(fourge PRIVATE FOURGE_HOPPER=$<BOOL:${FOURGE_HOPPER}>)
# Static, so that the library loads on a machine with no toolkit or driver.
target_link_libraries(fourge PRIVATE CUDA::cudart_static)
