"""Whatever a program does around its convolutions, it behaves as in eager mode."""

import subprocess
import sys
import tomllib
import weakref
from copy import deepcopy
from importlib.metadata import EntryPoint
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch_compiled import (
    Net,
    assert_same,
    check,
    compile_with_upfold,
    counting_runs,
    fresh_inference,  # noqa: F401
)

import upfold
from upfold.backends.cpu import Program
from upfold.integrations.torch import backend
from upfold.support.errors import OutOfMemory


def conv():
    return nn.Conv2d(8, 8, 3, padding=1)


def picture():
    return torch.randn(2, 8, 9, 7)


def overwrites_input(net, x):
    return net.a(F.relu(x, inplace=True))


def overwrites_view_of_input(net, x):
    y = net.a(x)
    x[:, :4].add_(y[:, 4:])
    return net.b(x)


def reads_old_name(net, x):
    y = net.a(x)
    early = net.b(y)
    F.leaky_relu(y, 0.3, True)
    y.mul_(2)
    return y + early


def reads_alias(net, x):
    y = net.a(x)
    alias = F.dropout(y, training=False)
    y.relu_()
    return net.b(alias)


def overwrites_part(net, x):
    y = net.a(x)
    y.chunk(2, 1)[1].sigmoid_()
    y[0] = 1
    return net.b(y)


def overwrites_second_view(net, x):
    y = net.a(x)
    torch.broadcast_tensors(x * 2, y)[1].relu_()
    return net.b(y)


def keeps_copy(net, x):
    y = net.a(x)
    kept = y.clone()
    y += 1
    return kept, y, y.clone()


def changes_shape(net, x):
    return net.a(x).unsqueeze_(0).relu()


@pytest.mark.parametrize(
    ("function", "regions"),
    [
        (overwrites_input, 1),
        (overwrites_view_of_input, 2),
        (reads_old_name, 1),
        (reads_alias, 2),
        (overwrites_part, 2),
        (overwrites_second_view, 2),
        (keeps_copy, 1),
        (changes_shape, 0),
    ],
)
def test_in_place_operators(function, regions):
    check(Net(function, a=conv(), b=conv()), picture(), regions=regions)


def test_a_region_s_input_is_overwritten_once_where_pytorch_is_asked_for_strides():
    model = Net(lambda net, x: net.a(x.sin().mul_(2)), a=conv())
    check(model, picture().contiguous(memory_format=torch.channels_last))


def test_views_share_memory_and_results_of_other_calls_do_not():
    model = Net(lambda net, x: ((y := net.a(x)), y[:, 2:], y.clone()), a=conv())
    compiled, x = compile_with_upfold(model), torch.randn(2, 8, 40, 40)
    whole, part, copy = compiled(x)
    later = [compiled(-x) for _ in range(3)]
    whole.zero_()
    assert not part.any()
    assert_same(copy, model(x)[0])
    assert_same(later[0], model(-x))
    assert x.resize_(4, 8, 40, 40).shape[0] == 4


def test_gradients_are_right_and_a_frozen_part_still_gains():
    model = nn.Sequential(conv().requires_grad_(False), nn.ReLU(), conv(), nn.BatchNorm2d(8), nn.ReLU(True))
    twin, x = deepcopy(model), picture()
    with torch.enable_grad():
        result, runs = counting_runs(compile_with_upfold(model), x)
        for loss in (result, twin(x)):
            loss.square().sum().backward()
        assert runs == 1
        assert_same(model[2].weight.grad, twin[2].weight.grad)
        assert_same(model[3].running_var, twin[3].running_var)
        x.requires_grad_()
        assert_same(
            *(torch.autograd.grad(it(x).square().sum(), x) for it in (compile_with_upfold(twin), twin))
        )


def test_training_mode_updates_statistics_and_draws_the_same_numbers():
    model = nn.Sequential(conv(), nn.BatchNorm2d(8), nn.Dropout(), conv())
    twin, x, results = deepcopy(model), picture(), []
    for function in (compile_with_upfold(model), twin):
        torch.manual_seed(1)
        results.append(function(x))
    assert_same(*results)
    assert_same(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_other_types_stay_in_pytorch(dtype):
    check(conv().to(dtype), picture().to(dtype), regions=0)


def test_autocast_to_float16_stays_in_pytorch():
    def function(net, x):
        with torch.autocast("cpu", torch.float16):
            low = net.a(x)
        return low, net.a(x)

    model = Net(function, a=conv())
    check(model, picture())
    with torch.autocast("cpu", torch.float16):
        check(model, picture(), regions=0)


@pytest.mark.parametrize("shape", [(0, 8, 9, 7), (8, 9, 7)])
def test_empty_and_unbatched_inputs_stay_in_pytorch(shape):
    check(conv(), torch.randn(shape), regions=0)


def test_other_devices_stay_in_pytorch():
    result, runs = counting_runs(compile_with_upfold(conv().to("meta")), picture().to("meta"))
    assert (result.device.type, runs) == ("meta", 0)


def test_strided_inputs_and_non_finite_values():
    model, x = nn.Sequential(conv(), nn.ReLU()), torch.randn(2, 8, 14, 9).transpose(2, 3)[..., ::2]
    x[0, 0, 4, 4] = torch.nan
    torch.testing.assert_close(compile_with_upfold(model)(x), model(x), equal_nan=True)


def test_options():
    model = conv()
    check(model, picture(), compiled=compile_with_upfold(model, options={"method": "direct"}))
    with pytest.raises(Exception, match="the options of the upfold back end are 'method' and"):
        compile_with_upfold(model, options={"speed": 11})(picture())


def test_the_entry_point_leads_to_the_back_end():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    group = "torch_dynamo_backends"
    assert EntryPoint("upfold", project["entry-points"][group]["upfold"], group).load() is backend


def test_upfold_does_not_import_pytorch():
    code = "import sys, upfold; upfold.upsample([[[1.0]]], 2); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


VIEW_WRITES = {
    "channels": lambda y: y[:, 4:].relu_(),
    "twice": lambda y: F.relu(y[..., 1:-1, 1:-1].mul_(2), inplace=True),
    "part of a chunk": lambda y: y.chunk(2, 1)[1].sigmoid_()[:, 1:],
    "first sample": lambda y: y[:1].add_(1),
    "detached": lambda y: y.narrow(3, 1, 4).detach().tanh_(),
    "new axis": lambda y: y[:, :, None].neg_(),
    "read by another operator": lambda y: y[:, 4:].relu_().transpose(0, 1),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", VIEW_WRITES)
def test_a_write_through_a_view_returns_the_view(name, dynamic):
    model, x = Net(lambda net, x: VIEW_WRITES[name](net.a(x)), a=conv()), picture()
    result = check(model, x, compiled=compile_with_upfold(model, dynamic=dynamic))
    assert result.storage_offset() == model(x).storage_offset()


def test_a_write_through_a_view_does_not_end_a_region_that_alone_reads_it():
    check(Net(lambda net, x: net.b(net.a(x)[..., :-2].relu_()), a=conv(), b=conv()), picture())


def test_strides_are_those_of_eager_mode_where_the_trace_predicts_others():
    model = nn.Sequential(nn.ConvTranspose3d(1, 4, 3), nn.ReplicationPad3d(1))
    check(model.to(memory_format=torch.channels_last_3d), torch.randn(2, 1, 6, 3, 5))


def test_strides_are_those_of_eager_mode_after_a_transpose():
    def function(net, x):
        y = net.a(x)
        return net.norm(y.flatten(2).transpose(1, 2)).transpose(1, 2).reshape(y.shape)[:1] * 2

    check(Net(function, a=nn.Conv2d(8, 32, 3), norm=nn.LayerNorm(32)), picture()[:1])


def test_an_axis_of_size_one_keeps_the_stride_of_eager_mode():
    check(Net(lambda net, x: net.a(x)[:, 1:].clone(), a=conv()), picture()[:1])


def test_a_weight_may_get_other_memory_in_the_trace():
    def function(x, weight, other):
        first = F.conv2d(x, weight)
        weight.data = other
        return first + F.conv2d(x, weight)

    other = torch.randn(8, 8, 3, 3).to(memory_format=torch.channels_last)
    check(function, picture(), torch.randn(8, 8, 3, 3), other, regions=0)


def test_results_are_inference_tensors_only_in_inference_mode():
    compiled, x = compile_with_upfold(conv()), picture()
    for mode in (torch.inference_mode, torch.no_grad) * 2:
        with mode():
            assert compiled(x).is_inference() == (mode is torch.inference_mode)


def test_an_input_may_be_unaligned():
    model, x = conv(), torch.frombuffer(bytearray(4033), dtype=torch.float32, offset=1).view(2, 8, 9, 7)
    assert_same(compile_with_upfold(model)(x.normal_()), model(x))


def test_results_can_grow():
    model, x = conv(), picture()
    compiled = compile_with_upfold(model)
    for use in (torch.Tensor.numpy, torch.Tensor.share_memory_, lambda y: y.resize_(9999)):
        use(compiled(x))
        result = compiled(x)
        assert result.untyped_storage().nbytes() == result.nbytes
        assert_same(result.resize_(4, 8, 9, 7)[:2], model(x))


@pytest.mark.parametrize("hold", [lambda y: y[0], torch.Tensor.untyped_storage, np.from_dlpack])
def test_memory_is_used_again_only_once_it_is_free(hold):
    compiled, x = compile_with_upfold(conv()), picture()
    first = weakref.ref(compiled(x).untyped_storage())
    result = compiled(x)
    assert result.untyped_storage() is first()
    held = hold(result)
    del result
    second = compiled(x)
    assert second.untyped_storage() is not first()
    del held
    assert compiled(x).untyped_storage() is first()


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda net, x: net.a(x).lgamma(), "lgamma stays in PyTorch: no converter"),
        (overwrites_input, "a write that shows through another name"),
        (lambda net, x: net.a(x)[:, 1:].relu_(), "a write through a view"),
        (lambda net, x: F.interpolate(x, scale_factor=2), "too little work"),
        (changes_shape, "changes a tensor's shape"),
        (lambda net, x: x + 1, "has no convolution"),
    ],
)
def test_refusals_are_logged_with_their_reason(function, reason, caplog):
    with caplog.at_level("DEBUG", "upfold.torch"):
        compile_with_upfold(Net(function, a=conv()))(picture())
    assert reason in caplog.text


@pytest.mark.parametrize("error", [upfold.Error, OutOfMemory, TypeError])
@pytest.mark.parametrize("method", ["__init__", "run"])
def test_unplanned_errors_are_raised(method, error):
    with (
        mock.patch.object(Program, method, side_effect=error("broken")),
        pytest.raises(error, match="broken"),
    ):
        compile_with_upfold(conv())(picture())


def test_sizes_that_do_not_fit_get_an_error_of_pytorch():
    compiled = compile_with_upfold(nn.Sequential(conv(), nn.Conv2d(8, 8, 5)), dynamic=True)
    compiled(picture())
    with pytest.raises(RuntimeError, match=r"(?i)kernel size"):
        compiled(torch.randn(2, 8, 9, 3))


@pytest.mark.parametrize(
    "use",
    [
        lambda y: y.__gt__(0).__eq__(y.__lt__(1)),
        lambda y: y.__neg__().__add__(1),
        lambda y: y.__rsub__(2).__rtruediv__(y),
        lambda y: y.__ge__(0).__invert__().__or__(y > 1),
        lambda y: y.__getitem__((slice(None), slice(0, 1))),
        lambda y: y.__iadd__(3).abs(),
    ],
)
def test_special_methods_may_be_called_by_name(use):
    check(
        Net(lambda self, x: (y := self.conv(x)) * use(y) + y, conv=nn.Conv2d(4, 8, 3)),
        torch.randn(1, 4, 9, 9),
    )
