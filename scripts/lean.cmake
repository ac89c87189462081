# Included at llama.cpp's project() call. llama-cpp-python forces the "common" library on in the
# CMake cache and never loads it; a plain variable hides the cached one.
set(LLAMA_BUILD_COMMON OFF)
