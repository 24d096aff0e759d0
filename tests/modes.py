"""Every way to differentiate `f(x, w)`. Each returns tensors to compare with the oracle's."""

import torch
from torch import func
from torch.autograd import forward_ad, functional, grad
from torch.utils.checkpoint import checkpoint

BOTH = (0, 1)
MODES = {}


def mode(function):
    MODES[function.__name__] = function
    return function


def _loss(f):
    return lambda x, w: (f(x, w) + 1).sin().sum()


def _leaves(*tensors):
    return tuple(tensor.clone().requires_grad_() for tensor in tensors)


def _noise(like, *stack):
    return torch.randn(*stack, *like.shape, dtype=like.dtype, device=like.device)


def _near(tensor, count=3):
    return tensor + 0.1 * _noise(tensor, count)


def _penalty(gradients, leaves, **options):
    return grad(sum(g.sin().sum() for g in gradients), leaves, **options)


def _on_plane(f, x, w):
    """Restrict the loss to two random directions, which keeps high orders small."""
    dx, dw = _noise(x, 2), _noise(w, 2)

    def restricted(a):
        return _loss(f)(x + a[0] * dx[0] + a[1] * dx[1], w + a[0] * dw[0] + a[1] * dw[1])

    return restricted, x.new_zeros(2)


@mode
def no_grad(f, x, w):
    with torch.no_grad():
        return f(*_leaves(x, w))


@mode
def inference_mode(f, x, w):
    with torch.inference_mode():
        return f(x, w)


@mode
def backward(f, x, w):
    x, w = _leaves(x, w)
    _loss(f)(x, w).backward()
    return x.grad, w.grad


@mode
def repeated_backward(f, x, w):
    leaves = _leaves(x, w)
    y = f(*leaves)
    return [grad(y, leaves, _noise(y), retain_graph=True) for _ in range(3)]


@mode
def one_input_at_a_time(f, x, w):
    leaves = _leaves(x, w)
    loss = _loss(f)(*leaves)
    return [grad(loss, leaf, retain_graph=True) for leaf in leaves]


@mode
def double_backward(f, x, w):
    leaves = _leaves(x, w)
    return _penalty(grad(_loss(f)(*leaves), leaves, create_graph=True), leaves)


@mode
def input_gradient_penalty(f, x, w):
    x, w = _leaves(x, w)
    return _penalty(grad(f(x, w).sum(), x, create_graph=True), w)


@mode
def triple_backward(f, x, w):
    leaves = _leaves(x, w)
    first = grad(_loss(f)(*leaves), leaves, create_graph=True)
    return _penalty(_penalty(first, leaves, create_graph=True), leaves)


@mode
def vmap_inputs(f, x, w):
    return func.vmap(f, (2, None))(_near(x).movedim(0, 2), w)


@mode
def vmap_weights(f, x, w):
    return func.vmap(f, (None, 0))(x, _near(w))


@mode
def vmap_nested(f, x, w):
    return func.vmap(func.vmap(f, (0, None)), (None, 0))(_near(x, 2), _near(w))


@mode
def backward_of_vmap_inputs(f, x, w):
    leaves = _leaves(_near(x), w)
    return grad(func.vmap(f, (0, None))(*leaves).sin().sum(), leaves)


@mode
def double_backward_of_vmap_weights(f, x, w):
    leaves = _leaves(x, _near(w))
    first = grad(func.vmap(f, (None, 0))(*leaves).sin().sum(), leaves, create_graph=True)
    return first, _penalty(first, leaves)


def _vmap_autograd(f, leaves, **options):
    y = f(*leaves)
    return func.vmap(lambda v: grad(y, leaves, v, retain_graph=True, **options))(_noise(y, 3))


@mode
def vmap_autograd_grad(f, x, w):
    return _vmap_autograd(f, _leaves(x, w))


@mode
def backward_of_vmap_autograd_grad(f, x, w):
    leaves = _leaves(x, w)
    return _penalty(_vmap_autograd(f, leaves, create_graph=True), leaves)


@mode
def is_grads_batched(f, x, w):
    y = f(*(leaves := _leaves(x, w)))
    return grad(y, leaves, _noise(y, 3), is_grads_batched=True)


@mode
def backward_of_is_grads_batched(f, x, w):
    y = f(*(leaves := _leaves(x, w)))
    return _penalty(grad(y, leaves, _noise(y, 3), is_grads_batched=True, create_graph=True), leaves)


@mode
def is_grads_batched_of_ensemble(f, x, w):
    y = func.vmap(f, (None, 0))(*(leaves := _leaves(x, _near(w, 2))))
    return grad(y, leaves, _noise(y, 3), is_grads_batched=True)


@mode
def func_grad(f, x, w):
    return func.grad(_loss(f), BOTH)(x, w)


@mode
def backward_of_func_grad(f, x, w):
    leaves = _leaves(x, w)
    return _penalty(func.grad(_loss(f), BOTH)(*leaves), leaves)


@mode
def func_vjp(f, x, w):
    y, pull = func.vjp(f, x, w)
    return pull(_noise(y))


@mode
def per_sample_gradients(f, x, w):
    return func.vmap(func.grad(_loss(f), BOTH), (0, None))(_near(x), w)


@mode
def ensemble_gradients(f, x, w):
    return func.vmap(func.grad(_loss(f), BOTH), (None, 0))(x, _near(w))


@mode
def jacrev(f, x, w):
    return func.jacrev(f, BOTH)(x, w)


@mode
def vmap_jacrev(f, x, w):
    return func.vmap(func.jacrev(f), (0, None))(_near(x, 2), w)


@mode
def jvp(f, x, w):
    return func.jvp(f, (x, w), (_noise(x), _noise(w)))


@mode
def jvp_without_grad(f, x, w):
    with torch.no_grad():
        return jvp(f, x, w)


@mode
def jacfwd(f, x, w):
    return func.jacfwd(f, BOTH)(x, w)


@mode
def jvp_of_vmap(f, x, w):
    return jvp(func.vmap(f, (None, 0)), x, _near(w))


@mode
def dual_tensors(f, x, w):
    with forward_ad.dual_level():
        y = f(forward_ad.make_dual(x, _noise(x)), forward_ad.make_dual(w, _noise(w)))
        return forward_ad.unpack_dual(y).tangent


@mode
def dual_tensors_over_backward(f, x, w):
    with forward_ad.dual_level():
        w = forward_ad.make_dual(*_leaves(w), _noise(w))
        return forward_ad.unpack_dual(grad(_loss(f)(x, w), w)[0]).tangent


@mode
def dual_cotangent(f, x, w):
    y = f(x, *(leaves := _leaves(w)))
    with forward_ad.dual_level():
        (gradient,) = grad(y, leaves, forward_ad.make_dual(_noise(y), _noise(y)))
        return forward_ad.unpack_dual(gradient).tangent


@mode
def backward_of_dual_tensors(f, x, w):
    leaves = _leaves(x, w)
    return _penalty([dual_tensors(f, *leaves)], leaves)


@mode
def hessian(f, x, w):
    return func.hessian(_loss(f), BOTH)(x, w)


@mode
def vmap_hessian(f, x, w):
    return func.vmap(func.hessian(_loss(f)), (None, 0))(x, _near(w, 2))


def _add_composition(*transforms):
    def composed(f, x, w):
        function, origin = _on_plane(f, x, w)
        for transform in reversed(transforms):
            function = getattr(func, transform)(function)
        return function(origin)

    MODES["_of_".join(transforms)] = composed


for _transforms in (
    ("jacfwd", "jacfwd"),
    ("jacrev", "jacfwd"),
    ("jacrev", "jacrev"),
    ("jacfwd", "jacfwd", "jacfwd"),
    ("jacfwd", "jacfwd", "jacrev"),
    ("jacrev", "jacfwd", "jacrev"),
    ("jacfwd", "jacrev", "jacfwd"),
):
    _add_composition(*_transforms)


@mode
def vectorized_jacobian(f, x, w):
    return functional.jacobian(f, (x, w), vectorize=True)


@mode
def vectorized_forward_jacobian(f, x, w):
    return functional.jacobian(f, (x, w), vectorize=True, strategy="forward-mode")


@mode
def vectorized_hessian(f, x, w):
    return functional.hessian(*_on_plane(f, x, w), vectorize=True)


@mode
def vectorized_forward_hessian(f, x, w):
    options = {"vectorize": True, "outer_jacobian_strategy": "forward-mode"}
    return functional.hessian(*_on_plane(f, x, w), **options)


@mode
def hessian_vector_product(f, x, w):
    return functional.hvp(_loss(f), (x, w), (_noise(x), _noise(w)))


def _recomputed(f, reentrant=False):
    return lambda x, w: checkpoint(f, x, w, use_reentrant=reentrant)


@mode
def checkpointed(f, x, w):
    return backward(_recomputed(f), x, w)


@mode
def checkpointed_reentrant(f, x, w):
    return backward(_recomputed(f, reentrant=True), x, w)


@mode
def checkpointed_double_backward(f, x, w):
    return double_backward(_recomputed(f), x, w)


@mode
def checkpointed_vmap_autograd_grad(f, x, w):
    return vmap_autograd_grad(_recomputed(f), x, w)


@mode
def saved_tensor_hooks(f, x, w):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: [t.detach().clone()], lambda t: t[0]):
        return double_backward(f, x, w)
