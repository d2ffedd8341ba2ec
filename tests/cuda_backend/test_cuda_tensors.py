"""PyTorch's CUDA tensors in layers and under `torch.compile`. Without `--cuda`, the CPU's stand in."""

# ruff: noqa: F811 (fixtures)

import pickle
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from cuda_tensors import cheap_hand_overs, check_whole, device  # noqa: F401
from torch import fx, nn
from torch._subclasses import FakeTensorMode
from torch.nn import functional
from torch_compiled import Net, compile_with_upfold, fresh_inference, randomized  # noqa: F401

import upfold
from upfold.integrations.torch import cuda_region
from upfold.integrations.torch.partition import Stretch, partition
from upfold.integrations.torch.weights import find_weights

pytestmark = pytest.mark.usefixtures("exact_products", "cheap_hand_overs")

TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@contextmanager
def tf32(convolutions, products):
    conv, matmul = torch.backends.cudnn.conv, torch.backends.cuda.matmul
    before = conv.fp32_precision, matmul.fp32_precision
    conv.fp32_precision, matmul.fp32_precision = convolutions, products
    try:
        yield
    finally:
        conv.fp32_precision, matmul.fp32_precision = before


@pytest.fixture
def exact_products():
    with tf32("ieee", "ieee"):
        yield


def classifier():
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.ConvTranspose2d(8, 8, 2, 2), nn.GELU()]
    return randomized(nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5)))


def small():
    return randomized(nn.Sequential(nn.Conv2d(8, 8, 3), nn.ReLU()))


@pytest.mark.parametrize("format", [torch.contiguous_format, torch.channels_last])
def test_a_layer_keeps_a_tensors_format_at_every_call(device, format):
    weight = torch.randn(8, 4, 2, 2, device=device)
    layer = upfold.ConvTranspose(weight, stride=2, device="cuda")
    for _ in range(3):
        x = torch.randn(2, 8, 3, 5, device=device).to(memory_format=format)
        wanted = functional.conv_transpose2d(x, weight, stride=2)
        torch.testing.assert_close(layer(x), wanted, check_stride=True, atol=1e-4, rtol=0)
        for out in (torch.empty_like(wanted), wanted.new_empty(2, 4, 6, 20)[..., ::2]):
            version = out._version
            assert layer(x, out) is out and out._version > version
            torch.testing.assert_close(out, wanted, atol=1e-4, rtol=0)
    torch.testing.assert_close(pickle.loads(pickle.dumps(layer))(x), wanted, atol=1e-4, rtol=0)


def test_tensors_like_a_known_one_are_not_taken_on_trust(device):
    layer = upfold.Conv(torch.eye(4)[[1, 0, 3, 2], :, None].numpy(), device="cuda")
    memory = torch.arange(49.0, device=device)
    for x in (memory[:48].view(2, 4, 6), memory[1:].view(2, 4, 6), memory[:48].view(2, 4, 6)._neg_view()):
        assert torch.equal(layer(x), x[:, [1, 0, 3, 2]])
    wanted = layer(x := memory[:48].view(2, 4, 6))
    assert torch.equal(layer(x, x), wanted)
    with pytest.raises(upfold.Error, match="requires gradients"), torch.enable_grad():
        layer(x.clone().requires_grad_())
    for unfit, message in [
        (x.double(), "got float64"),
        (x.bfloat16(), "got bfloat16"),
        (x.to_sparse(), "dense"),
    ]:
        with pytest.raises(upfold.Error, match=message):
            layer(unfit)
    with pytest.raises(upfold.Error, match="expanded"):
        layer(x, x[:1].expand(2, 4, 6))


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_a_compiled_module_of_each_type(device, dtype):
    model = classifier().to(device, dtype)
    compiled = compile_with_upfold(model)
    for size in (9, 9, 9, 12, 7):
        x = torch.randn(2, 3, size, size, device=device, dtype=dtype)
        check_whole(compiled, model, x, tolerance=TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast(device, dtype):
    def block(net, x):
        return x + net.out(functional.gelu(net.inner(net.norm(x))))

    model = randomized(Net(block, norm=nn.LayerNorm(16), inner=nn.Linear(16, 32), out=nn.Linear(32, 16)))
    # The sum is beyond float16's range, and stays in float32.
    x = torch.randn(2, 5, 16, device=device) * 1e5
    with torch.autocast(device, dtype):
        check_whole(compile_with_upfold(model.to(device)), model, x, tolerance=1e-5)


def test_the_switches_for_tf32_are_followed_at_each_call(device):
    model, x = classifier().to(device), torch.randn(2, 3, 9, 9, device=device)
    compiled = compile_with_upfold(model)
    for switches, precision, exact in [
        (("tf32", "ieee"), "tfloat32", 1),
        (("ieee", "ieee"), "float32", 0),
        (("ieee", "tf32"), "tfloat32", 2),
    ]:
        with tf32(*switches), mock.patch.object(cuda_region, "Program", wraps=cuda_region.Program) as made:
            torch.testing.assert_close(compiled(x), model(x), atol=5e-3, rtol=0)
        numerics = made.call_args.args[1]
        assert (numerics.precision, len(numerics.in_float32)) == (precision, exact)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_weights_that_change_behind_the_version_counter(device, dtype):
    model, x = small().to(device, dtype), torch.randn(1, 8, 6, 6, device=device, dtype=dtype)
    # Its memory is not aligned.
    model[0].bias.data = torch.randn(9, device=device, dtype=dtype)[1:]
    compiled = compile_with_upfold(model)
    for weight in (model[0].weight, model[0].bias):
        compiled(x)
        check_whole(compiled, model, x, tolerance=TOLERANCES[dtype])
        weight.data.view(-1)[-1] += 9
        check_whole(compiled, model, x, tolerance=TOLERANCES[dtype], runs=2)


def test_instances_of_one_class_keep_their_own_weights(device):
    models, x = [small().to(device) for _ in range(2)], torch.randn(1, 8, 6, 6, device=device)
    compiled = compile_with_upfold(lambda model, x: model(x))
    for model in models * 2:
        check_whole(lambda x, model=model: compiled(model, x), model, x, tolerance=2e-5)


def test_strided_inputs_and_numbers_that_vary(device):
    model = randomized(Net(lambda net, x, gain: net.inner(x) * gain, inner=small())).to(device)
    compiled = compile_with_upfold(model)
    for gain in (1.5, 2.5, 3.5):
        check_whole(compiled, model, torch.randn(1, 8, 6, 13, device=device)[..., 1::2], gain, tolerance=2e-5)


@pytest.mark.parametrize(
    ("home", "place", "is_weight"),
    [("cuda:0", "cpu", False), ("cuda:0", "cuda:1", False), ("cpu", "cpu", True)],
)
def test_no_region_watches_the_memory_of_another_gpu(home, place, is_weight):
    graph = fx.Graph()
    moved = graph.call_method("to", (weight := graph.placeholder("weight"), place), {"copy": True})
    graph.output(moved)
    # Where there is a GPU, a fake tensor starts its device, and there may be no second one.
    with FakeTensorMode(), mock.patch("torch.cuda.is_available", return_value=False):
        weight.meta["example_value"] = nn.Parameter(torch.empty(4, device=home))
        moved.meta["example_value"] = torch.empty(4, device=place)
    weights = find_weights(graph)
    assert weight in weights and (moved in weights) == is_weight
    assert not any(part.converted for part in partition(graph, weights) if isinstance(part, Stretch))
