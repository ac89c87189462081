# Included at ggml's project() call. It has GCC add prefetches to the quantized matrix kernels.
#
# For a step of several tokens, they read four rows of weights at once, and an x86 processor does
# not see the pattern. They then mostly wait for memory, so that a short draft or a second stream
# costs as much as computing each token apart. Prefetches do not change any result.
function(prefetch_weights)
    if (NOT TARGET ggml-cpu OR NOT CMAKE_CXX_COMPILER_ID STREQUAL "GNU"
            OR CMAKE_CXX_COMPILER_VERSION VERSION_LESS 9
            OR NOT CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
        return()
    endif()
    get_target_property(folder ggml-cpu SOURCE_DIR)
    # The stride and the ratio leave out the F32 and BF16 kernels, which would only get slower.
    # A block of Q8_0 has 34 bytes, and this latency makes GCC look about 18 kB ahead.
    set(common -fprefetch-loop-arrays --param=simultaneous-prefetches=100000
        --param=prefetch-minimum-stride=33)
    # The ratio depends on the tuning: with that for Intel's servers, it lets F32 and BF16 in.
    set_property(SOURCE ${folder}/ggml-cpu/llamafile/sgemm.cpp TARGET_DIRECTORY ggml-cpu
        PROPERTY COMPILE_OPTIONS ${common} -mtune=znver2
        --param=min-insn-to-prefetch-ratio=7 --param=prefetch-latency=80000)
    # For one token, a single row is read at a time. That gains less, and needs less of a lead.
    set_property(SOURCE ${folder}/ggml-cpu/arch/x86/quants.c TARGET_DIRECTORY ggml-cpu
        PROPERTY COMPILE_OPTIONS ${common}
        --param=min-insn-to-prefetch-ratio=1 --param=prefetch-latency=4000)
endfunction()
cmake_language(DEFER CALL prefetch_weights)
