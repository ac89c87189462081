"""From a model name to a GGUF file."""
