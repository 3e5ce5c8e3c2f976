"""Run LLM inference engines from recipes and say whether they got slower."""
