"""Workload generation: request lengths, prompts and arrival times."""
