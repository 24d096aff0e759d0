"""What the library assumes of each private PyTorch API."""

import contextlib
import warnings
import weakref

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from backsweep import _torch as private
from tests.cudnn import stand_in_for_cudnn
from tests.torchscript import HAS_TORCHSCRIPT


def on_backward(observe):
    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            return a + b

        @staticmethod
        def backward(ctx, cotangent):
            return observe(ctx, cotangent), cotangent

    return Probe.apply


class Square(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x * x

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, cotangent):
        return 2 * ctx.saved_tensors[0] * cotangent


def test_forward_ad_enabled():
    with forward_ad.dual_level():
        x = forward_ad.make_dual(torch.ones(()), torch.ones(()))
        with forward_ad._set_fwd_grad_enabled(False):
            assert forward_ad.unpack_dual(3 * x).tangent is None
            with private.forward_ad_enabled():
                assert forward_ad.unpack_dual(3 * x).tangent == 3


def test_load_forward_mode_leaves_nothing_to_warn_of():
    private.load_forward_mode()
    with warnings.catch_warnings(action="error"):
        assert torch.func.jvp(torch.neg, (torch.ones(()),), (torch.ones(()),)) == (-1, -1)


def test_in_dual_level():
    with forward_ad.dual_level():
        assert private.in_dual_level()
    assert not private.in_dual_level()


@pytest.mark.parametrize("transform", [torch.func.vmap, torch.func.grad, torch.func.jacfwd])
def test_in_func_transform(transform):
    seen = []
    transform(lambda x: (seen.append(private.in_func_transform()), x.sum())[1])(torch.ones(2))
    assert (seen, private.in_func_transform()) == ([True], False)


def test_is_exporting():
    class Flag(torch.nn.Module):
        def forward(self, x):
            return x + private.is_exporting()

    x = torch.zeros(())
    assert torch.export.export(Flag(), (x,)).module()(x) == 1
    assert torch.compile(Flag(), backend="eager", fullgraph=True)(x) == 0


def test_is_exporting_to_onnx_is_false_elsewhere():
    assert private.is_exporting_to_onnx() is False


def test_scan():
    def step(total, x):
        return total + x, total * x

    class Sums(torch.nn.Module):
        def forward(self, xs):
            return private.scan(step, torch.ones(()), xs)

    xs = torch.arange(3.0)
    total, products = torch.export.export(Sums(), (xs,)).module()(xs)
    assert (total, products.tolist()) == (4, [0, 1, 4])


def test_apply_untransformed_sees_through_a_finished_transform():
    x, escaped = torch.tensor(3.0, requires_grad=True), []
    torch.func.grad(lambda x: (escaped.append(x), x.sin())[1])(x)
    for given in x, escaped[0]:
        assert torch.autograd.grad(private.apply_untransformed(Square, given), x) == (6,)


def test_will_execute():
    seen = []

    def observe(ctx, cotangent):
        seen.append([private.will_execute(node) for node, _ in ctx.next_functions])
        return cotangent

    a, b = torch.ones((), requires_grad=True), torch.ones((), requires_grad=True)
    total = on_backward(observe)(a, inner := b * 2)
    for wanted in a, b, inner:
        torch.autograd.grad(total, wanted, retain_graph=True)
    total.backward(inputs=[a], retain_graph=True)
    total.backward()
    assert seen == [[True, False], [False, True], [False, True], [True, False], [True, True]]


def test_without_legacy_vmap_calls_once_for_all_levels():
    def fold(function, tensors, dims, size):
        pairs = zip(tensors, dims, strict=True)
        return function([t if t is None or dim == 0 else t[None] for t, dim in pairs])

    def product(tensors):
        shapes.append([t if t is None else tuple(t.shape) for t in tensors])
        return tensors[0] * tensors[1], None

    def call(a, b):
        result, nothing = private.without_legacy_vmap(product, [a, b, None], fold)
        assert nothing is None
        return result

    a, b, shapes, vmap = torch.randn(2, 4), torch.randn(3, 4), [], torch._vmap_internals._vmap
    assert torch.equal(vmap(lambda x: vmap(lambda y: call(x, y))(b))(a), a[:, None] * b)
    assert torch.equal(call(a, a), a * a)
    assert shapes == [[(2, 1, 4), (1, 3, 4), None], [(2, 4), (2, 4), None]]


def test_outside_func_transforms():
    def inside(x):
        with private.outside_func_transforms():
            assert not private.in_func_transform()
            assert private.is_plain(torch.ones(()) + 1)
        return x * x

    assert torch.func.vmap(torch.func.grad(inside))(torch.ones(2)).tolist() == [2, 2]


def test_is_plain():
    seen = []
    probe = on_backward(lambda ctx, cotangent: seen.append(private.is_plain(cotangent)))
    x = torch.nn.Parameter(torch.ones(2))
    for batched, cotangent in (False, torch.ones(2)), (True, torch.eye(2)):
        torch.autograd.grad(probe(x, x), x, cotangent, is_grads_batched=batched)
    for transform in torch.func.vmap, torch.func.grad:
        transform(lambda x: seen.append(private.is_plain(x)) or x.sum())(x)
    assert seen == [True, False, False, False]
    assert private.is_plain(x)
    assert not private.is_plain(x.as_subclass(type("Subclass", (torch.Tensor,), {})))


def test_in_backward_and_has_saved_tensor_hooks_find_a_recomputation():
    seen = []

    def observe(x):
        seen.append((private.has_saved_tensor_hooks(), private.in_backward()))
        return x.sin()

    x = torch.ones((), requires_grad=True)
    checkpoint(observe, observe(x), use_reentrant=False).backward()
    assert seen == [(False, False), (True, False), (True, True)]


def test_keeps_graph():
    seen, x = [], torch.ones((), requires_grad=True)
    y = on_backward(lambda ctx, cotangent: seen.append(private.keeps_graph()))(x, x)
    y.backward(retain_graph=True)
    y.backward()
    assert seen == [True, False]


def test_assert_on_device():
    private.assert_on_device(torch.tensor(True), "unseen")
    with pytest.raises(RuntimeError, match="the message"):
        private.assert_on_device(torch.tensor(False), "the message")


def test_flatten_for_cudnn(monkeypatch, device):
    weights = list(torch.nn.LSTM(2, 5, 2, proj_size=3, bidirectional=True).parameters())
    weights = [weight.detach().to(device).requires_grad_() for weight in weights]
    with stand_in_for_cudnn(monkeypatch) if device.type == "cpu" else contextlib.nullcontext():
        copies = private.flatten_for_cudnn(weights, "LSTM", 2, 2)
    assert len({tensor.untyped_storage().data_ptr() for tensor in (*copies, *weights)}) == 21
    torch.testing.assert_close(copies, weights)
    torch.testing.assert_close(torch.autograd.grad(copies, weights, weights), weights)


def test_outputs_of_and_saved(device):
    x = torch.randn(2, 3, device=device, requires_grad=True)
    node = x.max(1).values.grad_fn
    (output,) = private.outputs_of(node)
    assert (list(output.shape), output.dtype, output.device) == ([2], x.dtype, x.device)
    assert not output.is_nested_tensor
    assert private.saved(node, "dim") == 1
    kept = private.saved(x.sin().grad_fn, "self")
    assert torch.equal(kept, x)
    assert not kept.requires_grad


def test_function_of():
    x = torch.ones(2, requires_grad=True)
    results = Square.apply(x), x * x
    assert [private.function_of(result.grad_fn) for result in results] == [Square, None]


class Keeping(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, None, b)
        return a * b

    @staticmethod
    def backward(ctx, cotangent):
        a, _, b = ctx.saved_tensors
        return b * cotangent, a * cotangent


@pytest.mark.parametrize("multiply", [torch.mul, Keeping.apply])
def test_free_saved(multiply):
    x, other = torch.ones((), requires_grad=True), torch.ones(())
    result, storage = multiply(x, other), weakref.ref(other.untyped_storage())
    del other
    assert storage() is not None
    for _ in range(2):
        private.free_saved(result.grad_fn, "the message")
    assert storage() is None
    with pytest.raises(RuntimeError, match="the message"):
        result.backward()


def test_leaf_of():
    x = torch.ones(2, requires_grad=True)
    node = (square := Square.apply(x)).grad_fn
    node.variable = x
    assert private.leaf_of(node.next_functions[0][0]) is x
    assert private.leaf_of(node) is private.leaf_of(square.sin().grad_fn) is None


def test_is_builtin():
    x = torch.ones(2, requires_grad=True)
    (written := torch.zeros(3))[1:] = x
    results = x.sin(), written, torch.zeros(2).copy_(x), Square.apply(x)
    assert [private.is_builtin(each.grad_fn) for each in results] == [True, True, True, False]


def test_serial_number():
    x = torch.ones((), requires_grad=True)
    before, node, after = private.serial_number(), x.sin().grad_fn, private.serial_number()
    assert before == private.serial_number(node) < after


def test_version():
    x = torch.ones(2)
    before = private.version(x)
    x.add(1)
    assert private.version(x) == before
    x[1:].add_(1)
    assert private.version(x) > before


def test_has_gradient_hooks():
    x = torch.ones((), requires_grad=True)
    assert not private.has_gradient_hooks(x)
    with x.register_hook(print):
        assert private.has_gradient_hooks(x)
    assert not private.has_gradient_hooks(x)


def test_runs_plainly():
    seen, x = [], torch.ones(1)

    def look(x):
        seen.append(private.runs_plainly())
        return x * 2

    torch.vmap(look)(x)
    make_fx(look)(x)
    if HAS_TORCHSCRIPT:
        torch.jit.trace(look, x, check_trace=False)
    with forward_ad.dual_level():
        look(x)
    checkpoint(look, x, use_reentrant=False)
    look(x)
    assert seen == [False] * (4 + HAS_TORCHSCRIPT) + [True]


@pytest.mark.parametrize("reentrant", [False, True])
def test_is_checkpointing(reentrant):
    seen = []

    def look(x):
        seen.append(private.is_checkpointing())
        return x.sin()

    with torch.autograd.graph.save_on_cpu():
        x = look(torch.ones((), requires_grad=True))
    checkpoint(look, x, use_reentrant=reentrant).backward()
    assert seen == [False, not reentrant, True]


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_has_hooks(kind):
    module, modules = torch.nn.Linear(1, 1), torch.nn.modules.module
    for owner, name in (module, f"register_{kind}_hook"), (modules, f"register_module_{kind}_hook"):
        with getattr(owner, name)(print):
            assert private.has_hooks(module)
        assert not private.has_hooks(module)


def test_own_members():
    model = torch.nn.Sequential(torch.nn.Linear(1, 1))
    assert private.own_parameters(private.own_modules(model)["0"])["bias"] is model[0].bias


def test_will_accumulate():
    x, seen = torch.ones((), requires_grad=True), []
    (y := x * 2).register_hook(lambda _: seen.append(private.will_accumulate(x)))
    torch.autograd.grad(y, x, retain_graph=True)
    y.backward()
    assert seen == [False, True]


def test_compiled_modules():
    model = torch.nn.Linear(1, 1, bias=False)
    compiled = torch.compile(model, backend="eager")
    assert private.before_compiling(compiled) is private.before_compiling(model) is model
    assert list(map(private.uncompiled_name, compiled.state_dict())) == ["weight"]


def test_after_backward():
    x, seen = torch.ones((), requires_grad=True), []
    (y := x * 2).register_hook(lambda _: private.after_backward(lambda: seen.append(x.grad.item())))
    y.backward()
    assert seen == [2]


def test_dispatch_mode_sees_operations_and_their_schemas():
    class Watcher(private.DispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            seen.append((private.argument_names(operation), private.is_mutating(operation)))
            return operation(*args)

    x, seen = torch.ones(1), []
    assert not private.is_intercepted()
    with Watcher():
        x.sin().mul_(x)
        assert private.is_intercepted()
    assert seen == [(["self"], False), (["self", "other"], True)]


def test_wrapper_and_decomposition():
    class Names(torch.Tensor):
        __torch_function__ = private.NO_TORCH_FUNCTION

        @classmethod
        def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
            return private.decomposition_of(operation)(torch.zeros(1))

    wrapper = private.make_wrapper(Names, torch.ones(4, 3).T[1:], torch.float64)
    assert (wrapper.shape, wrapper.stride(), wrapper.dtype) == ((2, 4), (1, 3), torch.float64)
    assert torch.ops.aten.hardsigmoid.default(wrapper) == 0.5


def test_is_autocasting():
    with torch.autocast("cpu"):
        assert private.is_autocasting()
    assert not private.is_autocasting()


def test_shared_dual_level():
    one = torch.ones(())
    with private.shared_dual_level():
        with private.shared_dual_level():
            x = private.make_dual(2 * one, one)
        assert not private.in_dual_level()
        assert [each.item() for each in private.unpack_dual(x * x)] == [4, 4]
    with forward_ad.dual_level(), private.shared_dual_level():
        assert forward_ad.unpack_dual(x).tangent is None
        assert forward_ad.unpack_dual(private.make_dual(one, one)).tangent == 1


def test_in_custom_forward():
    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x + private.in_custom_forward()

    assert Probe.apply(torch.zeros(())) == 1
    for mode in torch.enable_grad, torch.no_grad, torch.inference_mode:
        with mode():
            assert not private.in_custom_forward()


def test_func_transforms_and_their_wrappers():
    x, seen = torch.ones(2), []

    def look(each):
        data = private.untransformed(each)
        seen.extend([private.func_transforms(), private.transform_level(each), data.shape])
        return each * each

    torch.vmap(lambda y: torch.func.jvp(torch.func.grad(look), (y,), (y,)))(x)
    assert seen == [["Vmap", "Jvp", "Grad"], 3, (2,)]
    assert (private.func_transforms(), private.is_transformed(x)) == ([], False)


def test_is_operator():
    assert private.is_operator(torch.ops.aten.gt.Scalar)
    assert not private.is_operator(torch.gt)
