"""The thread that batches, decodes and samples."""
