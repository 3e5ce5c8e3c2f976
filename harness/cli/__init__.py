"""The recipebench command."""
