"""Turn a plan into a running server, and stop it again."""
