"""What each plugin did to an exchange, for `explain` and the inspector. Nothing else loads this."""
