"""Tests that an accelerated model follows the Python state that its forward pass reads, and leaves it unchanged."""

import collections
import contextvars
import dataclasses
import functools
import gc
import itertools
import logging
import os
import random
import threading
import time
import types
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fe_fast
from fe_fast.tracing import match
from fe_fast.tracing.reachability import take_snapshot

from .compare import assert_near
from .foreign import Basis, mlp, stack_outputs
from .test_accelerate import X, assert_matches_unfused

GLOBAL_SETTINGS = {"solver": {"dt": 0.1}}
CALL_COUNT = 0


class EulerStep(nn.Module):
    def __init__(self, get_step_size):
        super().__init__()
        self.net = mlp([2, 16, 2])
        self._get_step_size = get_step_size

    def forward(self, x):
        return self._get_step_size(self) * self.net(x)


def build_basis(get_step_size):
    return Basis(EulerStep(get_step_size) for _ in range(4))


class Config:
    def __init__(self, dt):
        self.dt = dt

    @property
    def half_step(self):
        return self.dt / 2

    def get_step(self, module):
        return self.dt


@dataclasses.dataclass(slots=True)
class SlotConfig:
    dt: float


class AttributeDict(dict):
    __getattr__ = dict.__getitem__


class DelegatingConfig:
    def __init__(self, dt):
        self._values = {"dt": dt}

    def __getattr__(self, name):
        return self._values[name]

    def set_value(self, name, value):
        self._values[name] = value


def define_attribute_case(config, get_step_size=None):
    return get_step_size or (lambda module: config.dt), functools.partial(setattr, config, "dt")


def define_item_case(container, key):
    return lambda module: container[key], functools.partial(container.__setitem__, key)


def define_thread_local_case():
    local = threading.local()
    local.dt = 0.1
    return define_attribute_case(local)


def define_python_module_case():
    settings = types.ModuleType("settings")
    settings.dt = 0.1
    return define_attribute_case(settings)


def define_inherited_case():
    base = type("Base", (), {"dt": 0.1})
    config = type("Derived", (base,), {})()
    return define_attribute_case(base, lambda module: config.dt)


def define_closure_case():
    dt = 0.1

    def set_step_size(value):
        nonlocal dt
        dt = value

    return lambda module: dt, set_step_size


def define_nested_case():
    config = Config([(Config(0.1),)])
    return define_attribute_case(config.dt[0][0], lambda module: config.dt[0][0].dt)


def define_context_variable_case():
    variable = contextvars.ContextVar("dt", default=0.1)
    return lambda module: variable.get(), variable.set


def define_delegation_case():
    config = DelegatingConfig(0.1)
    return lambda module: config.dt, functools.partial(config.set_value, "dt")


def define_exec_case():
    scope = {}
    exec("class Settings:\n    dt = 0.1", scope)
    return define_attribute_case(scope["Settings"])


def define_buffer_case():
    module = nn.Module()
    module.register_buffer("mask", None)
    return lambda _: 0.1 if module.mask is None else 0.2, lambda value: setattr(module, "mask", torch.tensor(value))


def bind_config(config, get_step_size):
    return define_attribute_case(config, functools.partial(get_step_size, config))


# Each returns a function of the module that reads the step size, and a function that assigns it.
STEP_SIZE_SOURCES = {
    "plain object": lambda: define_attribute_case(Config(0.1)),
    "slots": lambda: define_attribute_case(SlotConfig(0.1)),
    "namespace": lambda: define_attribute_case(types.SimpleNamespace(dt=0.1)),
    "class": lambda: define_attribute_case(type("Settings", (), {"dt": 0.1})),
    "shadowed class attribute": lambda: define_attribute_case(type("Settings", (), {"dt": 0.1})()),
    "inherited": define_inherited_case,
    "python module": define_python_module_case,
    "thread local": define_thread_local_case,
    "context variable": define_context_variable_case,
    "closure": define_closure_case,
    "exec": define_exec_case,
    "optional buffer": define_buffer_case,
    "nested": define_nested_case,
    "delegation": define_delegation_case,
    "property": lambda: bind_config(Config(0.1), lambda config, module: config.half_step),
    "method": lambda: bind_config(Config(0.1), lambda config, module: config.get_step(module)),
    "computed name": lambda: bind_config(Config(0.1), lambda config, module: getattr(config, "td"[::-1])),
    "missing attribute": lambda: bind_config(type("Empty", (), {})(), lambda config, _: getattr(config, "dt", 0.1)),
    "dict": lambda: define_item_case({"dt": 0.1}, "dt"),
    "dict subclass": lambda: define_item_case(AttributeDict(dt=0.1), "dt"),
    "user dict": lambda: define_item_case(collections.UserDict(dt=0.1), "dt"),
    "list": lambda: define_item_case([0.1], 0),
    "array": lambda: define_item_case(np.array([0.1], dtype=np.float32), 0),
    "global dict": lambda: (
        lambda module: GLOBAL_SETTINGS["solver"]["dt"],
        lambda value: GLOBAL_SETTINGS["solver"].update(dt=value),
    ),
    "environment": lambda: (
        lambda module: float(os.environ.get("TEST_STEP_SIZE", "0.1")),
        lambda value: os.environ.update(TEST_STEP_SIZE=str(value)),
    ),
}


@pytest.mark.parametrize("name", STEP_SIZE_SOURCES)
def test_changed_step_size_is_used(name):
    get_step_size, set_step_size = STEP_SIZE_SOURCES[name]()
    model = fe_fast.accelerate(build_basis(get_step_size))
    with mock.patch.dict(os.environ):
        for step_size in (0.2, 0.3):
            assert_matches_unfused(model, X)
            set_step_size(step_size)
        assert_matches_unfused(model, X)


@pytest.mark.parametrize("config_type", [Config, SlotConfig, types.SimpleNamespace])
def test_config_replaced_by_equal_object_then_changed(config_type):
    model = build_basis(lambda module: module.config.dt)

    def assign_config(config):
        for net in model.nets:
            net.config = config

    assign_config(config_type(dt=0.1))
    assert_matches_unfused(fe_fast.accelerate(model), X)
    assign_config(config := config_type(dt=0.1))
    assert_matches_unfused(model, X)
    config.dt = 0.2
    assert_matches_unfused(model, X)


def test_unread_state_and_equal_values_cause_no_retrace():
    config = Config(0.1)
    config.iteration = 0
    logger = logging.getLogger(__name__)
    model = fe_fast.accelerate(build_basis(lambda module: logger.debug("step") or config.dt))
    model.losses = []
    model(X)
    with mock.patch.object(match, "Tracer", wraps=match.Tracer) as tracer:
        for _ in range(5):
            config.iteration += 1
            config.dt = float("0.1")
            model.losses.append(1.0)
            assert_matches_unfused(model, X)
    assert not tracer.called


@pytest.mark.parametrize(
    "get_step_size",
    [
        lambda module: random.random(),
        lambda module: np.random.uniform(),
        lambda module, generator=np.random.default_rng(0): generator.uniform(),  # noqa: B008
        lambda module, counter=itertools.count(1): next(counter),  # noqa: B008
        lambda module: time.perf_counter(),
    ],
)
def test_nondeterministic_step_size_is_not_frozen(get_step_size):
    with pytest.warns(UserWarning, match="runs unfused.*can change with each call"):
        model = fe_fast.accelerate(build_basis(get_step_size).double())
    assert not torch.equal(model(X.double()), model(X.double()))


def count_call(module):
    global CALL_COUNT
    CALL_COUNT += 1
    module.log.append(CALL_COUNT)
    module.has_run = True
    return 0.1


def test_side_effects_run_once_per_call():
    model = build_basis(count_call)
    for net in model.nets:
        net.log = []
    initial_count = CALL_COUNT
    with pytest.warns(UserWarning, match="runs unfused"):
        fe_fast.accelerate(model)
    assert not hasattr(model.nets[0], "has_run")
    for call_count in range(4):
        assert len(model.nets[0].log) == call_count
        assert CALL_COUNT - initial_count == 4 * call_count
        model(X)
    checkpoint(model, X, use_reentrant=False).sum().backward()


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("changes_within_iteration", [False, True])
def test_checkpoint_with_changing_step_size(use_reentrant, changes_within_iteration):
    config = Config(0.1)
    model = fe_fast.accelerate(build_basis(config.get_step))

    def take_step(x, dt, is_fused):
        config.dt = dt
        return x + (model(x) if is_fused else stack_outputs(model.nets, x)).sum(-1)

    for iteration in range(6):
        actual, expected = inputs = [X.clone().requires_grad_() for _ in range(2)]
        for step in range(2):
            dt = 0.1 + 0.01 * iteration + 0.1 * step * changes_within_iteration
            actual = checkpoint(take_step, actual, dt, True, use_reentrant=use_reentrant)
            expected = take_step(expected, dt, False)
        gradients = []
        for result, x in zip((actual, expected), inputs, strict=True):
            model.zero_grad()
            result.square().sum().backward()
            gradients.append(torch.cat([leaf.grad.flatten() for leaf in (x, *model.parameters())]))
        assert_near(*gradients, 1e-5)


def test_snapshot_does_not_keep_module_alive():
    net = mlp([2, 4, 2])
    snapshot, reference = take_snapshot([net]), weakref.ref(net)
    assert snapshot.is_current()
    del net
    gc.collect()
    assert reference() is None
