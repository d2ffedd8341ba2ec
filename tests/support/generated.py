"""The kernels that a layer would run on any instruction set, found without compiling or running them."""

from unittest import mock

import pytest

from upfold.backends.cpu import linking, program


class _Asked(Exception):
    """Holds the kernels that an executable wanted loaded."""


def kernels_of(problem, isa):
    def refuse(_, kernels):
        raise _Asked(*dict.fromkeys(kernels))

    with (
        mock.patch.object(program, "select_isa", lambda: isa),
        mock.patch.object(linking, "load_functions", refuse),
        pytest.raises(_Asked) as asked,
    ):
        problem.layer()(problem.x)
    return asked.value.args
