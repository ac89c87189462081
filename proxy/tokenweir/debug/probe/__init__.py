"""`tokenweir probe`: try each backend with a few small requests, and report what it honours."""
