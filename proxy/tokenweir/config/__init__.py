"""YAML into typed settings."""
