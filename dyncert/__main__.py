"""`python -m dyncert`."""

from dyncert.cli import main

main()
