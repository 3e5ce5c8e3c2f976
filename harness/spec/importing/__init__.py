"""Convert the files of other tools to recipes."""
