"""`serve --inspect`: a page that shows recent exchanges, on a loopback port of its own."""
