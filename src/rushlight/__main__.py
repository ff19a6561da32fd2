"""`python -m rushlight`."""

from rushlight.cli import main

main()
