"""List the commands of a shell script without executing it.

`shlex` discards the quoting that decides how a word expands, `bashlex` rejects arrays and
arithmetic, and tree-sitter's grammar misreads words such as `$A-$B.json`.
"""
