"""What hooks are handed."""
