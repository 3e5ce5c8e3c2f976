"""Detect, lease and monitor the machine's accelerators."""
