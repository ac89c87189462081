"""Keeping any of our processes responsive: signals, hangs, output and children."""
