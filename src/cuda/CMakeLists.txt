target_sources(fourge PRIVATE absent.cpp)
