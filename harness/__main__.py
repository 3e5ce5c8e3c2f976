"""`python -m harness`: the `recipebench` command, on a chosen interpreter."""

from harness.cli.main import main

main()
