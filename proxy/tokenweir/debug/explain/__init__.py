"""`tokenweir explain`: one saved request, run through a config and told step by step."""
