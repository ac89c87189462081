"""All knowledge of wire formats."""
