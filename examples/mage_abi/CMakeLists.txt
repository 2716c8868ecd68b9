add_library(mage_nvfp4 SHARED mage_nvfp4.cpp)
target_compile_options(mage_nvfp4 PRIVATE -Wall -Wextra)
target_link_libraries(mage_nvfp4 PRIVATE fourge)
# A copy also finds a libfourge.so that lies beside it.
set_target_properties(mage_nvfp4 PROPERTIES BUILD_RPATH "$ORIGIN")

if(FOURGE_GENERAL_ARCHITECTURES)
  target_sources(mage_nvfp4 PRIVATE gpu_memory.cpp)
  target_link_libraries(mage_nvfp4 PRIVATE CUDA::cudart_static)
  target_link_options(mage_nvfp4 PRIVATE -Wl,--exclude-libs,ALL)
else()
  target_sources(mage_nvfp4 PRIVATE gpu_absent.cpp)
endif()
