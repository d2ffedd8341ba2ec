"""`python -m upfold`."""

from upfold.cli import main

main()
