"""One test for each use of torch's private API, so that a new torch shows what it has changed."""

import ctypes
from functools import reduce

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.func import functionalize, jacfwd, jacrev, vmap
from torch.utils.flop_counter import FlopCounterMode

from fe_fast.core import _compat

X = torch.ones(2)
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_copy_tensors():
    sources = [torch.arange(6.0).view(2, 3).mT, torch.tensor(7)]
    targets = [torch.empty(3, 2), torch.tensor(0)]
    _compat.copy_tensors(targets, sources)
    assert all(map(torch.equal, targets, sources))


def test_is_gradient_used():
    weight, x = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    scaled_weight = 2 * weight
    product = scaled_weight * x
    nodes = [node for node, _ in product.grad_fn.next_functions]
    answers = []
    product.register_hook(lambda _: answers.append(list(map(_compat.is_gradient_used, nodes))))
    for source in x, weight, scaled_weight:
        torch.autograd.grad(product.sum(), source, retain_graph=True)
    product.sum().backward(inputs=[x], retain_graph=True)
    product.sum().backward()
    assert answers == [[False, True], [True, False], [True, False], [False, True], [True, True]]


def run_with_dual_level(function):
    with forward_ad.dual_level():
        function(X)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "transform",
    [lambda f: torch.func.vmap(f)(X), run_with_dual_level, lambda f: torch.jit.trace(f, X, check_trace=False)],
    ids=["vmap", "forward mode", "jit trace"],
)
def test_is_transformed(transform):
    answers = []

    def record_answer(x):
        answers.append(_compat.is_transformed())
        return x + 1

    transform(record_answer)
    record_answer(X)
    assert answers == [True, False]


def test_is_traced():
    assert not _compat.is_traced()
    with FlopCounterMode(display=False):
        assert _compat.is_traced()
    assert torch.compile(lambda x: x + _compat.is_traced(), backend="eager", fullgraph=True)(X).tolist() == [2, 2]


def test_has_readable_storage():
    answers = []
    x = X.clone().requires_grad_()
    y = 2 * x
    y.register_hook(lambda gradient: answers.append(_compat.has_readable_storage(gradient)))
    torch.autograd.grad(y, x, X, retain_graph=True)
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    assert answers == [True, False]
    assert not _compat.has_readable_storage(torch._efficientzerotensor(2))


def test_get_direct_apply():
    class Triple(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 3 * x)
        backward = staticmethod(lambda ctx, grad_output: 5 * grad_output)

    x = X.clone().requires_grad_()
    assert torch.autograd.grad(_compat.get_direct_apply(Triple)(x), x, X)[0].tolist() == [5, 5]


def test_enable_autograd_in_op():
    @torch.library.custom_op("fe_fast_tests::differentiate_square", mutates_args=())
    def differentiate_square(x: torch.Tensor) -> torch.Tensor:
        with _compat.enable_autograd_in_op():
            x = x.detach().requires_grad_()
            return torch.autograd.grad(x.square().sum(), x)[0]

    assert differentiate_square(X).tolist() == [2, 2]


def test_fill_empty_with_nan():
    with _compat.fill_empty_with_nan(False):
        with _compat.fill_empty_with_nan():
            assert torch.empty(100).isnan().all()
        assert not torch.are_deterministic_algorithms_enabled()


def test_flatten_tensors():
    matrix = torch.tensor([[1.0, 2.0], [3.0, 4.0]], requires_grad=True)
    flat = _compat.flatten_tensors([matrix.T, X])
    assert flat.tolist() == [1, 3, 2, 4, 1, 1]
    assert torch.autograd.grad(flat, matrix, torch.arange(6.0))[0].tolist() == [[0, 2], [1, 3]]


def test_tree_functions():
    assert _compat.tree_leaves(([1], {"a": 2})) == [1, 2]
    assert _compat.tree_map(str, ([1], {"a": 2})) == (["1"], {"a": "2"})


def test_get_parallel_for_address():
    callback_type = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
    function_type = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_int64] * 3, callback_type, ctypes.c_void_p)
    indices = []
    callback = callback_type(lambda begin, end, _: indices.extend(range(begin, end)))
    assert function_type(_compat.get_parallel_for_address())(0, 9, 1, callback, None) == 0
    assert sorted(indices) == list(range(9))


@needs_cuda
def test_cuda_device_and_stream():
    stream = torch.cuda.Stream()
    assert _compat.get_cuda_device_index() == torch.cuda.current_device()
    with torch.cuda.stream(stream):
        assert _compat.get_cuda_stream_handle(stream.device_index) == stream.cuda_stream


def test_module_dictionaries_are_live():
    module = nn.Module()
    dictionaries = [get(module) for get in (_compat.get_submodules, _compat.get_parameters, _compat.get_buffers)]
    module.child, module.weight, module.mean = nn.Identity(), nn.Parameter(torch.ones(1)), nn.Buffer(torch.ones(1))
    assert dictionaries == [{"child": module.child}, {"weight": module.weight}, {"mean": module.mean}]


def test_hook_dictionaries_are_live():
    module = nn.Identity()
    hooks, global_hooks = _compat.get_hooks(module), _compat.get_global_hooks()
    for kind in "forward", "forward_pre", "full_backward", "full_backward_pre":
        with getattr(module, f"register_{kind}_hook")(print):
            assert sum(map(len, hooks)) == 1
    for kind in "forward", "forward_pre":
        count = sum(map(len, global_hooks))
        with getattr(nn.modules.module, f"register_module_{kind}_hook")(print):
            assert sum(map(len, global_hooks)) == count + 1


def test_dispatch_mode_sees_operators():
    class Recorder(_compat.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            operators.append(operator)
            return operator(*args, **kwargs or {})

    operators = []
    with Recorder():
        X.sin()
    assert operators == [torch.ops.aten.sin.default]


def observe(transform, function):
    """What `function` returns when it is called on the argument inside `transform`."""
    answers = []

    def record_answer(x):
        answers.append(function(x))
        return 2 * x

    transform(record_answer)(torch.ones(3, 2))
    return answers[0]


def compose(*transforms):
    return lambda function: reduce(lambda inner, transform: transform(inner), reversed(transforms), function)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("transforms", "derivative_count", "is_forward", "is_batched"),
    [
        ((), 0, False, False),
        ((vmap,), 0, False, True),
        ((vmap, jacrev), 1, False, True),
        ((jacfwd, vmap), 1, True, True),
        ((jacfwd, jacfwd), 2, True, False),
        ((jacrev, jacrev), 2, False, False),
        ((functionalize,), 0, False, False),
    ],
)
def test_transform_inspection(transforms, derivative_count, is_forward, is_batched):
    def inspect(x):
        assert _compat.count_derivative_transforms() == derivative_count
        assert _compat.is_forward_mode() == (_compat.get_tangent(x) is not None) == is_forward
        assert _compat.is_batched(x) == is_batched
        assert _compat.is_functionalized() == (functionalize in transforms)
        assert len(_compat.get_transform_levels(x)) == len(transforms) + 1
        return _compat.unwrap_transforms(x)

    assert observe(compose(*transforms), inspect).shape == (3, 2)


def test_unwrap_if_expired():
    escaped = observe(jacrev, lambda x: x)
    assert len(_compat.get_transform_levels(_compat.unwrap_if_expired(escaped))) == 1


def test_node_numbers():
    earlier = torch.ones(1, requires_grad=True).sin()
    first_number = _compat.get_sequence_number()
    assert _compat.get_node_number(earlier.grad_fn) < first_number <= _compat.get_node_number(earlier.sin().grad_fn)
