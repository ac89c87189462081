"""What each model server reads of a request, for `translate_dialect`."""
