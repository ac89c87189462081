"""Responses and Messages, to and from chat."""
