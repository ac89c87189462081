"""The main process: start-up, reloads and workers."""
