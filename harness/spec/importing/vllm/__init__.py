"""Convert vLLM's commands and configuration files to recipes."""
