"""Keep secrets out of all output: a value that is not known to be safe is not stored or printed."""
