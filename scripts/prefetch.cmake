# Included at ggml's project() call. It has GCC add prefetches to the Q8_0 matrix kernels.
#
# For a step of several tokens, those kernels read four rows of weights at once, and an x86
# processor does not see the pattern. They then mostly wait for memory, so that a short draft or a
# second stream costs as much as computing each token apart. The results stay the same.
function(prefetch_weights)
    if (NOT TARGET ggml-cpu OR NOT CMAKE_CXX_COMPILER_ID STREQUAL "GNU"
            OR NOT CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
        return()
    endif()
    set(options
        -fprefetch-loop-arrays
        # About 18 kB ahead, which reaches the next four rows of a wide model too.
        --param=prefetch-latency=80000
        --param=simultaneous-prefetches=100000
        # These leave out the floating-point kernels, which would only get slower. A block of
        # Q8_0 has 34 bytes.
        --param=prefetch-minimum-stride=33
        --param=min-insn-to-prefetch-ratio=7
    )
    get_target_property(folder ggml-cpu SOURCE_DIR)
    set_source_files_properties(${folder}/ggml-cpu/llamafile/sgemm.cpp
        TARGET_DIRECTORY ggml-cpu PROPERTIES COMPILE_OPTIONS "${options}")
endfunction()
cmake_language(DEFER CALL prefetch_weights)
