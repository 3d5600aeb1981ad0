import gc
import weakref

import numpy as np
import pytest

import minigrad as mg
from minigrad.autograd import Function, grad, gradcheck, gradgradcheck, once_differentiable


def leaf(*values):
    return mg.tensor(values, requires_grad=True)


def defined(forward, backward=None):
    rules = {"forward": forward} | ({"backward": backward} if backward else {})
    return type("Mine", (Function,), {name: staticmethod(rule) for name, rule in rules.items()}).apply


def several_outputs(library):
    class Several(library.autograd.Function):
        @staticmethod
        def forward(ctx, x, power, weight, frozen):
            raised, grown, mask = x**power, (x * weight).exp(), (x > 1).to(x.dtype)
            ctx.save_for_backward(x, None, weight, grown)
            ctx.mark_non_differentiable(mask)
            ctx.power, ctx.needs = power, ctx.needs_input_grad
            return raised + frozen, grown, mask, x.argmax(), "text"

        @staticmethod
        def backward(ctx, d_raised, d_grown, d_mask, d_index, d_text):
            x, nothing, weight, grown = ctx.saved_tensors
            assert nothing is d_text is None and ctx.needs == ctx.needs_input_grad == (True, False, True, False)
            dx = d_raised * ctx.power * x ** (ctx.power - 1) + d_grown * grown * weight + d_mask
            return dx, None, (d_grown * grown * x).sum(), None

    return Several.apply


@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)])
def test_two_orders_of_derivatives_match_pytorch(torch, used):
    def run(library):
        x, weight = (library.tensor(np.array(v), requires_grad=True) for v in ([0.5, 2.0], 0.3))
        outputs = several_outputs(library)(x, 3, weight, library.tensor(1.0))
        assert [y.requires_grad for y in outputs[:4]] == [True, True, False, False] and outputs[4] == "text"
        first = library.autograd.grad(sum(outputs[i].sum() for i in used), (x, weight), create_graph=True)
        second = library.autograd.grad(sum((g * g).sum() for g in first), (x, weight))
        return [t.detach().numpy() for t in (*outputs[:4], *first, *second)]

    for ours, theirs in zip(run(mg), run(torch)):
        np.testing.assert_allclose(ours, theirs, rtol=1e-12)


def test_setup_context():
    class Exp(Function):
        @staticmethod
        def forward(x):
            return x.exp()

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(output)

        @staticmethod
        def backward(ctx, upstream):
            return upstream * ctx.saved_tensors[0]

    assert gradgradcheck(Exp.apply, leaf(0.5, -1.0))


def test_unmaterialised_gradients_are_none():
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        return x * 2, x * 3

    x = leaf(1.0)
    defined(forward, lambda ctx, a, b: b * 3 if a is None else None)(x)[1].backward()
    assert x.grad.item() == 3


def test_nothing_is_recorded_without_need():
    double = defined(lambda ctx, x: x * 2)
    assert not double(mg.ones(1)).requires_grad
    with mg.no_grad():
        assert not double(leaf(1.0)).requires_grad
    with pytest.raises(NotImplementedError, match="Mine does not define backward"):
        double(leaf(1.0)).backward()


@pytest.mark.parametrize(
    ("backward", "error", "message"),
    [
        (lambda ctx, g: g, RuntimeError, "Mine.backward returned 1 gradient, but forward took 2 arguments"),
        (lambda ctx, g: (g, None, g), RuntimeError, "Mine.backward returned 3 gradients"),
        (lambda ctx, g: (g, g), RuntimeError, "Mine.backward returned a gradient for input 1, which is not a tensor"),
        (lambda ctx, g: (g[:1], None), RuntimeError, r"Mine.backward returned shape \(1,\) for input 0, .* \(2,\)$"),
        (lambda ctx, g: (g.expand(3, 2).T, None), RuntimeError, r"shape \(2, 3\) for input 0"),
        (lambda ctx, g: (g.numpy(), None), TypeError, "Mine.backward returned a ndarray for input 0"),
    ],
)
def test_gradients_are_validated(backward, error, message):
    with pytest.raises(error, match=message):
        defined(lambda ctx, x, k: x * k, backward)(leaf(1.0, 2.0), 2).sum().backward()


def test_gradient_is_cast_to_the_inputs_dtype():
    x = leaf(1.0)
    defined(lambda ctx, x: x.double(), lambda ctx, g: g)(x).backward()
    assert x.grad.dtype == mg.float32


@pytest.mark.parametrize("create_graph", [False, True])
def test_backward_may_edit_a_gradient_that_others_share(create_graph):
    x, y = leaf(1.0), leaf(1.0)
    other = y * 1
    total = defined(lambda ctx, x: x * 5, lambda ctx, g: g.mul_(5))(x) + other
    assert [g.item() for g in grad(total, (x, y), create_graph=create_graph)] == [5, 1]


def test_returned_gradient_is_not_adopted():
    x, constant = leaf(1.0), mg.ones(1)
    for _ in range(3):
        defined(lambda ctx, x: x * 1, lambda ctx, g: constant)(x).backward()
    assert (x.grad.item(), constant.item()) == (3, 1)


def test_output_that_is_an_input_can_be_edited():
    x = leaf(1.0, 2.0)
    hidden = x * 1
    reversed_ = defined(lambda ctx, x: x.view_as(x), lambda ctx, g: -g)(hidden)
    reversed_ *= 3
    (reversed_ + hidden).sum().backward()
    assert hidden.tolist() == [1, 2] and x.grad.tolist() == [-2, -2]


@pytest.mark.parametrize("edited", ["input 0", "result"])
def test_edit_of_a_saved_tensor_is_refused(edited):
    def forward(ctx, x):
        ctx.save_for_backward(x, out := x.exp())
        return out

    x = leaf(1.0) * 1
    y = defined(forward, lambda ctx, g: g * ctx.saved_tensors[1])(x)
    (y if edited == "result" else x).add_(1)
    with pytest.raises(RuntimeError, match=f"the {edited} of Mine is needed"):
        y.backward()


def test_in_place_forward_must_be_declared():
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(3)

    x = leaf(1.0, 2.0)
    hidden = x * 1
    view = hidden[1:]
    assert defined(forward, lambda ctx, g: g * 3)(view) is view
    hidden.sum().backward()
    assert hidden.tolist() == [1, 6] and x.grad.tolist() == [1, 3]
    with pytest.raises(RuntimeError, match="edited input 0 in place"):
        defined(lambda ctx, x: x.mul_(3))(x * 1)
    with pytest.raises(RuntimeError, match="both an input and an output"):
        defined(lambda ctx, x: forward(ctx, x) + 1)(x * 1)
    with pytest.raises(RuntimeError, match="on a leaf"):
        defined(forward)(x)


class NumpySine(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return mg.tensor(np.sin(x.numpy()))

    @staticmethod
    @once_differentiable
    def backward(ctx, upstream):
        return upstream * mg.tensor(np.cos(ctx.saved_tensors[0].numpy()))


def test_once_differentiable_refuses_a_second_derivative():
    x = leaf(0.5, 1.0)
    assert gradcheck(NumpySine.apply, x)
    (first,) = grad(NumpySine.apply(x).sum(), x, create_graph=True)
    np.testing.assert_allclose(first.numpy(), np.cos([0.5, 1.0]), rtol=1e-6)
    with pytest.raises(RuntimeError, match=r"NumpySine\.backward is marked once_differentiable"):
        grad((first + x).sum(), x)


@pytest.mark.parametrize("backward", ["none", "plain", "recorded"])
def test_saved_tensors_are_freed_without_the_collector(backward):
    def forward(ctx, x):
        ctx.save_for_backward(out := x.exp())
        return out

    exp, x = defined(forward, lambda ctx, g: g * ctx.saved_tensors[0]), leaf(1.0)
    gc.disable()
    try:
        y = exp(x)
        array, loss = weakref.ref(y.numpy()), y * 2
        del y
        assert array() is not None
        if backward != "none":
            grad(loss, x, create_graph=backward == "recorded")
        if backward != "plain":
            del loss
        assert array() is None
    finally:
        gc.enable()


def test_misuse():
    x = leaf(1.0)
    with pytest.raises(TypeError, match=r"NumpySine\.apply"):
        NumpySine()(x)
    with pytest.raises(TypeError, match="pass them one by one"):
        NumpySine.apply([x])
    with pytest.raises(TypeError, match="set an attribute of ctx"):
        defined(lambda ctx, x: ctx.save_for_backward(3))(x)
    with pytest.raises(RuntimeError, match="only be read in backward"):
        defined(lambda ctx, x: ctx.saved_tensors)(x)
    with pytest.raises(TypeError, match="the Function NumpySine"):
        mg.fuse(lambda x: NumpySine.apply(x))(x)
