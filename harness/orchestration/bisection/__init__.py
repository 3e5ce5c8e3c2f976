"""Find the first slow revision: list the revisions, build each, and search."""
