"""Normalizations of data that varies little around a large mean."""

import pytest
import torch
from torch import nn
from torch_compiled import compile_with_upfold, counting_runs, fresh_inference  # noqa: F401


def fitted_batch_norm():
    norm = nn.BatchNorm2d(24)
    norm.running_mean.fill_(250)
    norm.running_var.fill_(0.05**2)
    return norm


@pytest.mark.parametrize("norm", [nn.InstanceNorm2d(24), nn.GroupNorm(2, 24), fitted_batch_norm()], ids=str)
def test_a_flat_page_is_normalized_to_the_last_bit_of_its_mean(norm):
    x = 250 + 0.05 * torch.randn(1, 24, 300, 300)
    net = nn.Sequential(norm, nn.Conv2d(24, 24, 1, bias=False)).eval()
    nn.init.dirac_(net[1].weight)
    got, runs = counting_runs(compile_with_upfold(net), x)
    assert runs == 1
    assert (got - net.double()(x.double())).abs().max() <= 2**-16 / 0.05
