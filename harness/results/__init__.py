"""Metric definitions, stored results, their history and the regression gate."""
