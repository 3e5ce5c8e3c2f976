"""The reports of `ab` and `bisect`, which compare two variants instead of a run and its history."""
