"""A module's writes show wherever eager mode shares memory, or it is refused."""

from contextlib import suppress
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch_compiled import Net, fresh_inference  # noqa: F401
from torch_exported import assert_close, check

import upfold


def written(function, to_source, rereads=True):
    def forward(net, x):
        z = function(y := x * 2)
        (y if to_source else z).add_(1)
        return (z * 1, y * 1) if rereads else z * y.shape[0]

    return Net(forward)


MAY_COPY = {
    "a transpose": lambda y: y.mT.contiguous(),
    "a crop": lambda y: y[..., :4].contiguous(),
    "a channel": lambda y: y[:, 0].contiguous(),
    "a reshape": lambda y: y.mT.reshape(y.shape[0], -1),
    "a reshaped crop": lambda y: y[:, :2].flatten(0, 1),
    "a ravel": lambda y: y[..., 0].ravel(),
    "two in a row": lambda y: y[:, :2].contiguous().mT.flatten(1),
    "a view": lambda y: y.contiguous().flatten(1),
    "channels last": lambda y: y[..., None].contiguous(memory_format=torch.channels_last),
    "a conversion": lambda y: y[..., None].to(memory_format=torch.channels_last),
}


@pytest.mark.parametrize("first", [(2, 3, 6), (1, 3, 4), (2, 3, 1)])
@pytest.mark.parametrize("to_source", [False, True])
@pytest.mark.parametrize("name", MAY_COPY)
def test_a_write_to_what_is_copied_only_at_some_sizes(name, to_source, first):
    model = check(module := written(MAY_COPY[name], to_source), first)
    for x in map(torch.randn, [(2, 3, 6), (1, 3, 6), (2, 3, 4), (2, 1, 5), (2, 2, 5), (3, 3, 1), (1, 1, 1)]):
        with suppress(upfold.Error):
            assert_close(model(x.numpy()), module(x))


def test_only_sizes_at_which_a_copy_shows_are_refused():
    def forward(net, x, rereads):
        z = x.mT.contiguous().relu_()
        return z + x.mT if rereads else z

    check(Net(partial(forward, rereads=False)), (2, 3, 6), (2, 1, 6))
    model = check(Net(partial(forward, rereads=True)), (2, 3, 6), (1, 2, 9))
    with pytest.raises(upfold.Error, match=r"contiguous\(\) would share"):
        model(np.ones((2, 1, 6), np.float32))


FOLLOWED = {
    "one of several results": lambda y: y.max(1)[0],
    "columns": lambda y: y.hsplit(2)[1],
    "depths": lambda y: y.dsplit([1, 4])[1],
    "a dropout": lambda y: nn.Dropout().eval()(y),
    "a dropout of nothing": lambda y: torch.dropout(y[..., :4], 0.0, True),
    "a dropout of channels": lambda y: nn.Dropout1d().eval()(y),
    "a shuffle of one group": lambda y: F.channel_shuffle(y, 1),
}
OTHER_VIEWS = {
    "einsum": lambda y: torch.einsum("bct->btc", y),
    "narrow": lambda y: y.narrow(2, 1, 2).mT,
    "movedim": lambda y: y.mT.movedim(0, 2),
    "broadcast_tensors": lambda y: torch.broadcast_tensors(y[0] * 1, y[:])[1],
}


@pytest.mark.parametrize("to_source", [False, True])
@pytest.mark.parametrize("name", FOLLOWED)
def test_a_write_shows_where_eager_mode_shares_memory(name, to_source):
    check(written(FOLLOWED[name], to_source), (2, 4, 6), (3, 4, 6))


@pytest.mark.parametrize("name", OTHER_VIEWS)
def test_a_write_through_other_views_is_refused_only_if_their_source_is_read(name):
    check(written(OTHER_VIEWS[name], to_source=True), (2, 4, 6), (3, 4, 6))
    check(written(OTHER_VIEWS[name], to_source=False, rereads=False), (2, 4, 6), (3, 4, 6))
    with pytest.raises(upfold.Error, match=f"a write through the result of aten.{name}"):
        check(written(OTHER_VIEWS[name], to_source=False), (2, 4, 6))


@pytest.mark.parametrize("view", [lambda y: y.unfold(2, 3, 1), lambda y: y[:1].expand(3, -1, -1)])
def test_a_write_to_a_view_that_overlaps_itself_is_refused(view):
    def forward(net, x):
        (z := view(x * 2))[0, :, 0].zero_()
        return z * 1

    with pytest.raises(upfold.Error, match="a write through"):
        check(Net(forward), (2, 4, 6))


def writes(net, x):
    y = net.conv(x)
    first, (second, third) = y[:, :2], y[:, 2:].chunk(2, 1)
    before = first * 1
    y[:, 1, 1:-1] += 3
    third.transpose(1, 2)[:, ::2].mul_(-2)
    y.permute(2, 0, 1)[0].fill_(7)
    y.view(y.shape[0], -1)[:, 5] = 0
    x *= 2
    return y, before, first.relu_(), second + third, x


def test_writes_show_in_every_view():
    check(Net(writes, conv=nn.Conv1d(4, 6, 3)), (2, 4, 12), (3, 4, 17))
