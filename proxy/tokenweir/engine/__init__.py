"""The embedded engine. It runs in a child process; the proxy imports none of it."""
