"""Parse recipes and test lists into cases."""
