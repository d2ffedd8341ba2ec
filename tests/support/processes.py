"""Runs a program in a fresh interpreter, where a crash or a hang cannot take the tests with it."""

import os
import subprocess
import sys
from pathlib import Path
from textwrap import dedent


def python_command(program, *arguments):
    return [sys.executable, "-c", dedent(program), *map(str, arguments)]


def environment_with(**variables):
    path = os.pathsep.join([str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])])
    return {**os.environ, "PYTHONPATH": path, **variables}


def run_python(program, *arguments, memory=None, cpu_seconds=None, timeout=300, **variables):
    """Returns what it prints, and fails unless it ends well.

    `memory` caps its address space, in bytes. The cap on time counts the processor's, which a busy machine
    does not stretch.
    """
    caps = {"RLIMIT_AS": memory, "RLIMIT_CPU": cpu_seconds}
    prelude = "".join(
        f"import resource; resource.setrlimit(resource.{name}, ({most}, {most}))\n"
        for name, most in caps.items()
        if most
    )
    done = subprocess.run(
        python_command(prelude + dedent(program), *arguments),
        env=environment_with(**variables),
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, f"exit status {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done.stdout
