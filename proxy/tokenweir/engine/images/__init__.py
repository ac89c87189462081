"""Images in a request: reading them, and their place among a prompt's tokens."""
