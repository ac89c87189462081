"""One module for each command. Its docstring is the help; it has `add_arguments` and `run`."""
