"""Helpers with no knowledge of the proxy."""
