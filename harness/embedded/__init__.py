"""A small torch inference server that runs as a separate process."""
