"""Speculative decoding: guesses at a reply's next tokens, and what it costs to check them."""
