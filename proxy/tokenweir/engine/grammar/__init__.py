"""Constraints on the output."""
