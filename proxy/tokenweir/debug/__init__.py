"""What each plugin did to a request. Loaded only when asked for."""
