"""A long-lived process for one library, which is kept stopped except while it answers a request.

Stopping it is what keeps its spinning threads from taking a core during another library's turn.
"""

import multiprocessing
import os
import signal
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

from benchmarks.libraries import Settings
from benchmarks.runner import Runner

_TIMEOUT_SECONDS = 120

# Given to every library alike. Those that cannot reuse an output then pay no page faults for a fresh one,
# and their buffers get the huge pages that NumPy asks for on behalf of its own.
_ENVIRONMENT = {
    "GLIBC_TUNABLES": ":".join(
        f"glibc.malloc.{setting}" for setting in ("mmap_max=0", "trim_threshold=4000000000", "hugetlb=1")
    ),
    "OPENBLAS_NUM_THREADS": "1",  # NumPy's threads would spin after each check.
}


class Refused(Exception):
    """The library raised an exception. Its process lives on."""


class Crashed(Exception):
    """The process died or hung, and what it had prepared is lost. The next request starts another."""


class Worker:
    def __init__(self, library: str, settings: Settings) -> None:
        self.library = library
        self._settings = settings
        self._running: tuple[BaseProcess, Connection] | None = None

    def call(self, method: str, *arguments: object) -> Any:
        """Calls a method of the process's `Runner`."""
        process, pipe = self._running = self._running or self._start()
        try:
            _send_signal(process, "SIGCONT")
            pipe.send((method, arguments))
            if not pipe.poll(_TIMEOUT_SECONDS):
                self.close()
                raise Crashed(f"no answer in {_TIMEOUT_SECONDS} s")
            succeeded, answer = pipe.recv()
        except (EOFError, OSError):
            self.close()
            raise Crashed(f"exit code {process.exitcode}") from None
        _send_signal(process, "SIGSTOP")
        if not succeeded:
            raise Refused(answer)
        return answer

    def close(self) -> None:
        if self._running:
            process, pipe = self._running
            process.kill()
            process.join()
            pipe.close()
            self._running = None

    def _start(self) -> tuple[BaseProcess, Connection]:
        os.environ.update(_ENVIRONMENT)
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, self.library, self._settings))
        process.start()
        theirs.close()
        return process, ours


def _send_signal(process: BaseProcess, name: str) -> None:
    if process.pid and hasattr(signal, name):  # Windows cannot stop a process.
        os.kill(process.pid, getattr(signal, name))


def _serve(pipe: Connection, library: str, settings: Settings) -> None:
    if not os.environ.get("BENCHMARKS_VERBOSE"):  # Several libraries print from native code.
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    runner = Runner(library, settings)
    while True:
        method, arguments = pipe.recv()
        try:
            pipe.send((True, getattr(runner, method)(*arguments)))
        except Exception as error:
            pipe.send((False, " ".join(f"{type(error).__name__}: {error}".split())[:300]))
