"""From a request to jobs, and from tokens to a reply."""
