# Included at llama.cpp's project() call. llama-cpp-python forces the "common" library on in the
# CMake cache and never loads it; a plain variable hides the cached one.
set(LLAMA_BUILD_COMMON OFF)

# Most of libmtmd only describes graphs for ggml to compute, and is not worth the optimizer's
# time. Two of its files loop over pixels.
function(compile_mtmd_quickly)
    if (NOT TARGET mtmd)
        return()
    endif()
    set_target_properties(mtmd PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
    target_compile_options(mtmd PRIVATE -O0)
    get_target_property(folder mtmd SOURCE_DIR)
    set_source_files_properties(${folder}/mtmd-image.cpp ${folder}/mtmd-subcontext.cpp
        TARGET_DIRECTORY mtmd PROPERTIES COMPILE_OPTIONS -O3)
endfunction()
cmake_language(DEFER DIRECTORY ${CMAKE_SOURCE_DIR} CALL compile_mtmd_quickly)
