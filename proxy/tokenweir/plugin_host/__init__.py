"""The hooks, and calling them."""
