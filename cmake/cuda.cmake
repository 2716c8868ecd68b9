# Turns FOURGE_CUDA into the architectures to compile for. Both lists are empty in a build without CUDA.
set(FOURGE_GENERAL_ARCHITECTURES "")
set(FOURGE_HOPPER_ARCHITECTURES "")
