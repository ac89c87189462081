"""llama.cpp itself."""
