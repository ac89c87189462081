"""Find and rewrite the text of requests, replies and streams, in any endpoint's format."""
