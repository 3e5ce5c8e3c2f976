"""Summaries and comparisons of torch profiler traces."""
