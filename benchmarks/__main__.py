import sys

from benchmarks.cli import app

try:
    app(prog_name="python -m benchmarks")
except (OSError, ValueError) as error:
    sys.exit(f"error: {error}")
