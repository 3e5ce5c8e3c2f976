"""Timed rounds against one server, and their metrics and validation."""
