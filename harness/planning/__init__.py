"""Pure functions that plan a recipe's limits, graph sizes and buckets for any engine."""
