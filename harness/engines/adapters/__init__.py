"""The built-in engine adapters, one module per engine."""
