"""What only a GPU can show. `scripts/test-cuda` runs it, and needs PyTorch, CuPy and JAX for CUDA."""

import os
import re
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from cuda_tensors import cheap_hand_overs, check_whole, counting_runs  # noqa: F401
from onnx import parser
from torch import nn
from torch_compiled import Net, compile_with_upfold, fresh_inference, randomized  # noqa: F401

import upfold

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
pytestmark = pytest.mark.usefixtures("cheap_hand_overs")

ORDER = [1, 0, 3, 2]
SWAP = np.eye(4, dtype=np.float32)[ORDER, :, None]
X = np.arange(48, dtype=np.float32).reshape(2, 4, 6)
POOLS = """<ir_version: 8, opset_import: ["" : 17]>
g (float[N, 4, W] x) => (float[N, 4, V] y) {
    a = MaxPool <kernel_shape = [2]> (x)
    b = AveragePool <kernel_shape = [2]> (a)
    y = MaxPool <kernel_shape = [2]> (b)
}"""
LONG_CYCLES = 400_000_000  # about a fifth of a second


def pools(device="cuda"):
    return upfold.load(parser.parse_model(POOLS).SerializeToString(), device=device)


def in_new_process(program, **environment):
    lines = f"import os, numpy as np, upfold\n{textwrap.dedent(program)}"
    result = subprocess.run(
        [sys.executable, "-c", lines],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def network():
    layers = [nn.Conv2d(8, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3, groups=16)]
    return randomized(nn.Sequential(*layers, nn.SiLU(), nn.ConvTranspose2d(16, 3, 4, 2, 1))).cuda().half()


def test_the_manuals_example():
    page = (Path(__file__).parents[2] / "docs/devices.md").read_text()
    (example,) = re.findall(r"^```py\n(.*?)^```", page, re.M | re.S)
    exec(example, {})


def test_the_device_is_listed():
    descriptions = {device.name: device.description for device in upfold.devices()}
    assert torch.cuda.get_device_name(0) in descriptions["cuda:0"]


@pytest.mark.parametrize(
    "make", [lambda device: upfold.Conv(SWAP, device=device), pools], ids=["layer", "model"]
)
def test_calls_are_ordered_on_the_current_stream_and_do_not_wait(make):
    call, source, stream = make("cuda"), torch.from_numpy(X).cuda(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for turn in range(4):
            x = torch.zeros_like(source)
            torch.cuda._sleep(LONG_CYCLES)
            y = call(x.add_(source + turn)).clone()
            assert turn < 2 or not stream.query()
            np.testing.assert_allclose(y.cpu(), make("cpu")(X + turn), rtol=1e-6)


def test_threads_share_a_model_on_their_own_streams():
    model, wanted = pools(), pools("cpu")(X)

    def work(number):
        with torch.cuda.stream(torch.cuda.Stream()):
            results = [model(torch.from_numpy(X + number + turn).cuda()) - turn for turn in range(100)]
            np.testing.assert_allclose(torch.stack(results).cpu(), [wanted + number] * 100, rtol=1e-6)
        np.testing.assert_allclose(model(X), wanted, rtol=1e-6)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))


def test_cupy():
    import cupy

    layer = upfold.Conv(cupy.asarray(SWAP), device="cuda")
    with cupy.cuda.Stream(non_blocking=True):
        x = cupy.asarray(X)
        y = layer(x)
        assert isinstance(y, cupy.ndarray)
        np.testing.assert_array_equal(y.get(), X[:, ORDER])
        layer(x[::-1, :, ::2], y[..., 1::2])
        np.testing.assert_array_equal(y.get()[..., 1::2], X[::-1, ORDER, ::2])
        np.testing.assert_array_equal(layer(torch.from_numpy(X).cuda(), y).get(), X[:, ORDER])
        np.testing.assert_allclose(pools()(x).get(), pools("cpu")(X), rtol=1e-6)


def test_jax():
    import jax

    layer = upfold.Conv(SWAP, device="cuda")
    for dtype in (np.float32, np.float16):
        results = [layer(jax.numpy.asarray(X, dtype) + turn) for turn in range(5)]
        for turn, y in enumerate(results):
            assert isinstance(y, jax.Array) and y.device.platform == "gpu"
            np.testing.assert_array_equal(y * 2, (X[:, ORDER].astype(dtype) + turn) * 2, strict=True)
    np.testing.assert_allclose(pools()(jax.numpy.asarray(X)), pools("cpu")(X), rtol=1e-6)


def test_an_array_with_nothing_but_dlpack():
    x = torch.from_numpy(X).cuda()[..., ::2]
    bare = type("Bare", (), {"__dlpack__": x.__dlpack__, "__dlpack_device__": x.__dlpack_device__})()
    assert torch.equal(torch.from_dlpack(upfold.Conv(SWAP, device="cuda")(bare)), x[:, ORDER])


def test_a_profile_and_tuning():
    model, inputs = pools(), {"x": torch.from_numpy(X).cuda()}
    assert all(0 < seconds < 1 for _, seconds in model.profile(inputs))
    assert model.tune(inputs, tries=1).file is None


def test_first_calls_can_be_captured_and_outlive_their_owners():
    x, graph = torch.zeros(X.shape, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = pools()(upfold.Conv(SWAP, device="cuda")(x))
    upfold.Conv(-SWAP, device="cuda")(X)
    x.copy_(torch.from_numpy(X))
    graph.replay()
    np.testing.assert_allclose(y.cpu(), pools("cpu")(X[:, ORDER]), rtol=1e-6)


def test_a_compiled_module_can_be_captured():
    model, x = network(), torch.randn(1, 8, 16, 16, device="cuda").half()
    compiled, graph = compile_with_upfold(model), torch.cuda.CUDAGraph()
    compiled(x)
    with torch.cuda.graph(graph):
        y, runs = counting_runs(compiled, x)
    x.normal_()
    graph.replay()
    assert runs == 1 and torch.equal(y, compiled(x))


def test_a_captured_function_reads_its_weight_arguments_at_each_replay():
    x, weight = torch.randn(1, 8, 16, 16, device="cuda"), torch.randn(8, 8, 3, 3, device="cuda")
    compiled, graph = compile_with_upfold(lambda x, w: torch.conv2d(x, w).relu()), torch.cuda.CUDAGraph()
    compiled(x, weight)
    torch.conv2d(x, weight)
    with torch.cuda.graph(graph):
        y = compiled(x, weight)
    weight.normal_()
    graph.replay()
    torch.testing.assert_close(y, torch.conv2d(x, weight).relu())


def test_a_compiled_module_takes_its_tensors_from_pytorch():
    model, x = network(), torch.randn(8, 8, 128, 128, device="cuda").half()
    compiled = compile_with_upfold(model)
    check_whole(compiled, model, x, tolerance=4e-3)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    y = compiled(x)
    assert torch.cuda.max_memory_allocated() > torch.cuda.memory_allocated() >= before + y.nbytes


def test_a_trace_on_two_devices():
    def both(net, x):
        return net.there(net.here(x).relu().cuda() + torch.arange(4).cuda()).relu().cpu() * 2

    model = randomized(Net(both, here=nn.Conv2d(8, 8, 3), there=nn.Conv2d(8, 8, 3).cuda()))
    y, runs = counting_runs(compile_with_upfold(model), x := torch.randn(1, 8, 6, 6))
    torch.testing.assert_close(y, model(x), atol=1e-2, rtol=0)
    assert runs == 1


def test_a_tensor_on_another_device_is_refused():
    with pytest.raises(upfold.Error, match="device='cuda:0'"):
        upfold.Conv(SWAP)(torch.from_numpy(X).cuda())


def test_no_memory_left():
    layer, x = upfold.Upsample(4, device="cuda"), torch.ones(1, 64, 512, 512, device="cuda")
    # A cap on this process leaves the other tests their memory.
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(2**29 / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(upfold.Error, match="out of memory"):
            layer(x)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    with pytest.raises(upfold.Error, match="this run needs"):
        upfold.Upsample(64, device="cuda")(x)
    assert layer(x).min() == 1


@pytest.mark.parametrize(
    "start", ["upfold.upsample(x, 2, device='cuda')", "from cuda.bindings import driver; driver.cuInit(0)"]
)
def test_a_child_is_refused(start):
    output = in_new_process(f"""
        x = np.ones((1, 1, 2), np.float32)
        {start}
        if not os.fork():
            try:
                upfold.upsample(x, 2, device="cuda")
            except upfold.Error as error:
                print(error, flush=True)
            os._exit(0)
        print(os.wait()[1], upfold.upsample(x, 2, device="cuda").sum())
    """)
    assert "after a fork" in output and output.endswith("0 4.0\n")


def test_no_visible_device():
    program = """
        try:
            upfold.Upsample(2, device="cuda")
        except upfold.Error as error:
            print(error, [device.name for device in upfold.devices() if "cuda" in device.name])
    """
    assert in_new_process(program, CUDA_VISIBLE_DEVICES="").endswith("or use device='cpu' []\n")
