"""Which sizes of a module stay free, and which are refused because it would go another way."""

import math
import numbers

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch_compiled import Net, fresh_inference  # noqa: F401
from torch_exported import assert_close, check

import upfold


def test_a_batch_of_one_is_free_where_the_module_allows():
    conv = nn.Conv2d(3, 4, 3)
    assert check(conv, (1, 3, 8, 8), (5, 3, 3, 9)).inputs[0].shape == (None, 3, None, None)
    for function in (
        lambda net, x: net.conv(x if x.shape[0] == 1 else -x),
        lambda net, x: net.conv(x).squeeze(0),
        lambda net, x: net.conv(x).view(1, 4, 36),
    ):
        assert check(Net(function, conv=conv), (1, 3, 8, 8)).inputs[0].shape[0] == 1


def test_what_needs_a_fixed_size_fixes_no_more_than_it_must(caplog):
    attention = Net(lambda net, x: F.scaled_dot_product_attention(x, x, x))
    assert check(attention, (1, 9, 8), (2, 5, 8)).inputs[0].shape == (None, None, 8)
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
    assert check(nn.AdaptiveAvgPool2d(20), (2, 3, 40, 40)).inputs[0].shape == (2, 3, 40, 40)
    assert "takes only the sizes of the example" in caplog.text


def test_sizes_that_take_another_branch_are_refused():
    module = Net(lambda net, x: net.conv(x if x.shape[2] > 10 else -x), conv=nn.Conv1d(2, 2, 1))
    model = check(module, (2, 2, 20), (2, 2, 11))
    with pytest.raises(upfold.Error, match=r"another way at test_from_torch_sizes\.py"):
        model(np.ones((2, 2, 10), np.float32))


@pytest.mark.parametrize(
    "factor", [lambda n: max(n, 10, 3), lambda n: min(20 / n, 2), lambda n: math.pow(2, n - 10)]
)
def test_branches_inside_pythons_own_functions_count(factor):
    model = check(Net(lambda net, x: x * factor(x.shape[1])), (2, 12), (3, 15))
    with pytest.raises(upfold.Error, match="another way at a m"):
        model(np.ones((2, 5), np.float32))


def matched(n):
    match n:
        case int():
            return True
    return False


@pytest.mark.parametrize(
    "is_plain",
    [
        lambda n: isinstance(n, int),
        lambda n: isinstance(n // 2, tuple | numbers.Integral),
        lambda n: isinstance(n / 2, float) and not isinstance(n / 2, int),
        lambda n: isinstance(n > 2, bool),
        matched,
    ],
)
def test_a_free_size_is_a_plain_number_to_the_module(is_plain):
    check(Net(lambda net, x: x * 2 if is_plain(x.shape[1]) else -x), (2, 5), (3, 8))
    assert "__getattribute__" not in vars(torch.SymInt)


def test_rounding_a_size_to_tens_fixes_it():
    assert check(Net(lambda net, x: x * round(x.shape[1], -1)), (2, 26), (3, 26)).inputs[0].shape == (
        None,
        26,
    )


def test_a_squeeze_counts_even_if_only_its_shape_is_read():
    model = check(Net(lambda net, x: x * x.squeeze().ndim), (2, 3), (4, 2))
    with pytest.raises(upfold.Error, match="would squeeze"):
        model(np.ones((2, 1), np.float32))


def zeroed(x):
    x[..., : x.shape[2] - 8] = 0
    return x


FROM_SIZES = {
    "uneven parts": lambda x: torch.cat(x.tensor_split(3, dim=2)[::-1], 2),
    "crops": lambda x: x[..., x.shape[2] - 10 :][:, :, : x.shape[2] - 8],
    "a crop from the end": lambda x: x[..., : 9 - x.shape[2]],
    "a write to a crop": zeroed,
    "a remainder of floats": lambda x: x * (x.shape[2] % 2.5),
    "bits of a size": lambda x: x * (x.shape[2] & 7) + (x.shape[2] | 5),
    "a truth as a number": lambda x: x + x * (x.shape[2] > 12),
    "a pool of fixed windows": lambda x: (
        F.max_pool1d(x, 3, 2, 1, ceil_mode=True)[..., :4] + nn.MaxPool1d(3)(x)[..., :4]
    ),
    "a mean as a pool": lambda x: F.avg_pool1d(x, x.shape[2:]),
    "a maximum as a pool": lambda x: F.max_pool1d(x, x.size(2)),
}


@pytest.mark.parametrize("name", FROM_SIZES)
def test_amounts_that_are_made_of_sizes(name):
    check(Net(lambda net, x: FROM_SIZES[name](x * 2)), (2, 3, 12), (1, 3, 13), (2, 3, 20))


@pytest.mark.parametrize(
    "function", [lambda x: x[..., : x.shape[2] - 8], lambda x: x if x.is_same_size(x.mT) else -x]
)
def test_sizes_that_change_the_meaning_of_a_call_are_refused(function):
    model = check(Net(lambda net, x: function(x)), (2, 3, 12))
    with pytest.raises(upfold.Error, match="another way at a slice or a test of sizes"):
        model(np.ones((2, 5, 5), np.float32))


def test_an_amount_that_is_overwritten_does_not_keep_its_old_value():
    module = Net(lambda net, x: x * (net.n + 0).clamp_(max=1).item(), n=nn.Buffer(torch.tensor(3)))
    check(module, (2, 5))


def test_sizes_that_must_agree_or_be_multiples():
    module = Net(lambda net, x, y: (x.view(x.shape[0], -1, 4).sum(2), x + y))
    model, x = upfold.from_torch(module, torch.ones(2, 8), torch.ones(2, 8)), torch.randn(3, 20)
    assert_close(model(x.numpy(), x.numpy()), module(x, x))
    for shapes in ([(3, 18), (3, 18)], [(3, 20), (3, 16)]):
        with pytest.raises(upfold.Error):
            model(*(np.ones(shape, np.float32) for shape in shapes))


def test_amounts_that_are_kept_in_tensors():
    def padded(net, x):
        frames = torch.ceil((x.shape[-1] - net.kernel) / net.stride).to(torch.int64)
        return net.conv(F.pad(x, (0, max(frames * net.stride + net.kernel - x.shape[-1], net.least))))

    amounts = {name: nn.Buffer(torch.tensor(n)) for name, n in (("kernel", 5), ("stride", 3), ("least", 0))}
    check(Net(padded, conv=nn.Conv1d(2, 2, 5, 3), **amounts), (2, 2, 21), (1, 2, 10), (1, 2, 32))
