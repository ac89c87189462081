"""One process's HTTP server."""
