"""Threads, forks, Ctrl-C and the end of the process."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from textwrap import dedent

import numpy as np
import pytest
from onnx import parser
from opencl_samples import X, Y, new_queue, swapping_layer
from processes import run_python
from pyopencl import array as device_array
from small_models import HEADER

import upfold

PRELUDE = """
import atexit, os, pickle, signal, sys, threading, time
from unittest import mock
import numpy as np, pyopencl as cl, pyopencl.array, upfold
from opencl_samples import *
from upfold.backends.gpu.drivers.opencl.devices import own_queue

def keep_calling(layer):
    def call():
        while True:
            layer(X)
    threading.Thread(target=call, daemon=True).start()

def interrupt(call):
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        call()
    except KeyboardInterrupt:
        print("interrupted")
"""
# Each step takes the largest of two neighbours.
POOLS = parser.parse_model(
    f"{HEADER} g (float[n, 4, w] t0) => (float[n, 4, v] t5) {{"
    + "".join(f" t{i + 1} = MaxPool <kernel_shape = [2]> (t{i})" for i in range(5))
    + "}"
).SerializeToString()


def run(program, *arguments):
    return run_python(PRELUDE + dedent(program), *arguments, timeout=100).splitlines()


def test_threads_share_a_model_on_their_own_queues_and_sizes():
    model, context = upfold.load(POOLS, device="opencl"), new_queue().context

    def work(number):
        queue = new_queue(context, ordered=number % 2)
        inputs = [np.arange(4 * w, dtype=np.float32).reshape(1, 4, w) + number for w in range(6, 36)]
        results = [model(device_array.to_device(queue, x) if number else x) for x in inputs]
        for x, y in zip(inputs, results, strict=True):
            np.testing.assert_array_equal(y.get() if number else y, x[..., 5:])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_a_forked_child_is_refused_uses_the_cpu_and_exits():
    lines = run("""
        layer = swapping_layer()
        layer(X)
        keep_calling(layer)
        for _ in range(3):
            if not os.fork():
                signal.alarm(60)
                for call in (lambda: layer(X), lambda: layer.explain(X.shape), lambda: swapping_layer()(X)):
                    try:
                        call()
                    except upfold.Error as error:
                        print("after a fork" in str(error))
                print(np.array_equal(swapping_layer("cpu")(X), Y))
                sys.exit()
            print(os.wait()[1] == 0, flush=True)
        print(np.array_equal(layer(X), Y))
    """)
    assert lines == ["True"] * 16


@pytest.mark.parametrize("used", [True, False])
def test_a_child_of_a_program_that_uses_opencl_by_itself_does_not_hang(used):
    program = """
        if sys.argv[1] == "True":
            context = cl.create_some_context(interactive=False)
            cl.array.to_device(cl.CommandQueue(context), X).get()
            upfold.backends.gpu.drivers.opencl.process._LONGEST_PROBE_SECONDS = 1
        if not os.fork():
            signal.alarm(60)
            try:
                print(np.array_equal(swapping_layer()(X), Y))
            except upfold.Error:
                print("refused")
            sys.stdout.flush()
            os._exit(0)  # as multiprocessing's children end, which leaves the parent's context alone
        print(os.wait()[1])
    """
    assert run(program, used) == ["refused" if used else "True", "0"]


def test_used_layers_and_models_go_to_a_new_process(tmp_path):
    layer, model, path = swapping_layer(), upfold.load(POOLS, device="opencl"), tmp_path / "both"
    path.write_bytes(pickle.dumps([(layer, layer(X)), (model, model(X))]))
    program = "print([np.array_equal(f(X), y) for f, y in pickle.load(open(sys.argv[1], 'rb'))])"
    assert run(program, path) == ["[True, True]"]
    np.testing.assert_array_equal(layer(X), Y)


def test_exit_ends_daemon_threads_and_waits_for_the_device():
    lines = run("""
        layer = swapping_layer()
        layer(X)
        for _ in range(3):
            keep_calling(layer)
        queue = new_queue(own_queue(find_device(0)).context)
        x, gate = cl.array.to_device(queue, X), cl.UserEvent(queue.context)
        x.add_event(gate)
        y = layer(x)

        def open_gate():
            time.sleep(0.3)
            print("at work", flush=True)
            gate.set_status(cl.command_execution_status.COMPLETE)

        threading.Thread(target=open_gate, daemon=True).start()
    """)
    assert lines == ["at work"]


def test_kernels_are_built_after_the_main_thread_has_ended():
    lines = run("""
        def serve():
            threading.main_thread().join()
            print(np.array_equal(swapping_layer()(X), Y))

        threading.Thread(target=serve).start()
    """)
    assert lines == ["True"]


def test_ctrl_c_ends_a_wait_and_cuts_a_model_short(tmp_path):
    (tmp_path / "pools.onnx").write_bytes(POOLS)
    program = """
        layer, model = swapping_layer(), upfold.load(sys.argv[1], device="opencl")
        queue = own_queue(find_device(0))
        x, out = cl.array.to_device(queue, X), np.empty_like(Y)
        layer(x), model(x).finish()
        with closed_gate(queue):
            interrupt(lambda: layer(x, out=out))
            interrupt(lambda: layer(X))

        def slow_step(*arguments, enqueue=cl.enqueue_nd_range_kernel):
            cl.enqueue_barrier(queue, wait_for=[gate])
            return enqueue(*arguments)

        gate = cl.UserEvent(queue.context)
        with mock.patch.object(cl, "enqueue_nd_range_kernel", side_effect=slow_step) as steps:
            interrupt(lambda: model(X))
        gate.set_status(cl.command_execution_status.COMPLETE)
        print(steps.call_count < 5, np.array_equal(layer(X), Y), np.array_equal(model(X), X[..., 5:]))
    """
    assert run(program, tmp_path / "pools.onnx") == [*["interrupted"] * 3, "True True True"]


def test_ctrl_c_does_not_wait_for_a_build():
    lines = run("""
        from upfold.backends.gpu.drivers.opencl import building

        layer, may_end = swapping_layer(), threading.Event()
        with mock.patch.object(building, "cached_program", lambda *arguments: may_end.wait()):
            interrupt(lambda: layer(X))
        may_end.set()
        print(np.array_equal(layer(X), Y))
    """)
    assert lines == ["interrupted", "True"]
