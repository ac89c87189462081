"""HTTP and server-sent events, with no knowledge of models."""
