"""`GroupedMLP`: initialisation, conversion to and from modules, copying and list compatibility."""

import copy
import pickle

import pytest
import torch
from torch import nn

import fe_fast
from fe_fast import GroupedMLP, UnsupportedModel

from .compare import assert_near
from .foreign import mlp, stack_outputs


def test_seeded_initialisation_matches_sequential_modules():
    torch.manual_seed(3)
    modules = [mlp([2, 5, 7, 2]) for _ in range(3)]
    torch.manual_seed(3)
    expected = torch.stack([nn.utils.parameters_to_vector(module.parameters()) for module in modules])
    assert torch.equal(GroupedMLP([2, 5, 7, 2], 3).weight, expected)


@pytest.mark.parametrize("activation", [nn.Tanh, nn.ReLU, nn.Sigmoid, nn.SiLU, nn.GELU, nn.Softplus])
@pytest.mark.parametrize("bias", [True, False])
def test_modules_round_trip_is_bitwise_exact(activation, bias):
    modules = [mlp([3, 51, 77, 2], activation, bias) for _ in range(3)]
    x = torch.randn(9, 3)
    net = GroupedMLP.from_modules(modules)
    assert_near(net(x), stack_outputs(modules, x), 1e-5)
    for module, exported in zip(modules, net.to_modules(), strict=True):
        assert all(map(torch.equal, module.parameters(), exported.parameters()))
        assert torch.equal(module(x), exported(x))


def test_input_map_round_trip():
    net, x = GroupedMLP([3, 8, 2], 2, input_map=["sincos", 3]), torch.randn(5, 2)
    assert_near(stack_outputs(net.to_modules(), x), net(x), 1e-5)
    assert torch.equal(GroupedMLP.from_modules(net.to_modules())(x), net(x))


def test_from_modules_rejects_unsupported_layer():
    module = nn.Sequential(mlp([2, 4, 4]), nn.Dropout(), nn.Linear(4, 2)).eval()
    with pytest.raises(UnsupportedModel, match="Dropout"):
        GroupedMLP.from_modules([module])


def test_training_by_index_matches_module_list():
    net, x = GroupedMLP([2, 8, 2], 3), torch.randn(16, 2)
    modules = net.to_modules()
    for nets in (net, modules):
        optimizer = torch.optim.Adam([parameter for member in nets for parameter in member.parameters()], 0.01)
        for _ in range(3):
            optimizer.zero_grad()
            loss = sum((nets[index](x) - index).square().mean() for index in range(len(nets)))
            loss.backward()
            optimizer.step()
    assert_near(net(x), stack_outputs(modules, x), 1e-5)


def test_in_place_weight_update_takes_effect(backend):
    net, x = GroupedMLP([2, 8, 2], 2).to(backend.device), torch.randn(4, 2, device=backend.device)
    net(x)
    net.weight.data.zero_()
    assert not net(x).any()


def test_deepcopy_and_pickle_are_independent():
    net, x = GroupedMLP([2, 8, 2], 2, input_map=2), torch.randn(4, 2)
    expected = net(x)
    copies = [copy.deepcopy(net), pickle.loads(pickle.dumps(net))]
    net.weight.data.zero_()
    assert all(torch.equal(net_copy(x), expected) for net_copy in copies)


@pytest.mark.parametrize("mix", ["field", "step"])
def test_lists_and_callables_match_grouped_mlp(mix):
    net = GroupedMLP([2, 8, 2], 3)
    x0 = torch.randn(4, 2)
    times = torch.linspace(0, 1, 5)
    coefficients = torch.randn(4, 1, 3)
    expected = fe_fast.rollout(net, x0, times, coefficients, mix=mix)
    modules = net.to_modules()
    per_net_callables = [lambda x, index=index: net[index](x) for index in range(3)]
    for field in (lambda x: net(x), per_net_callables):
        assert_near(fe_fast.rollout(field, x0, times, coefficients, mix=mix), expected, 1e-5)
    with fe_fast.use_backend("cpp"):
        for field in (modules, nn.ModuleList(modules), list(net)):
            assert torch.equal(fe_fast.rollout(field, x0, times, coefficients, mix=mix), expected)
