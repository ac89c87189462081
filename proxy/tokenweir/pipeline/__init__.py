"""One request's way through the proxy. Start with `handler`."""
