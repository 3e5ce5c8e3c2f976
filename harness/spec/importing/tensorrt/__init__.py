"""Convert TensorRT-LLM's test ids and configuration files to recipes."""
