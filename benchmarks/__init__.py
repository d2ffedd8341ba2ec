"""Times upfold beside other libraries. Run `python -m benchmarks --help` in the repository root."""
