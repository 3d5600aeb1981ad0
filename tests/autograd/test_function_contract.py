"""`Function` keeps PyTorch's contract, and its second derivative is right or an error."""

import numpy as np
import pytest

import minigrad as mg
from minigrad import func, nn
from minigrad.autograd import grad, gradgradcheck


def leaf(*values, lib=mg):
    return lib.tensor(np.array(values), requires_grad=True)


def defined(lib=mg, **rules):
    members = {name: staticmethod(rule) if callable(rule) else rule for name, rule in rules.items()}
    return type("Mine", (lib.autograd.Function,), members).apply


def assert_as_in_pytorch(torch, run):
    for ours, theirs in zip(run(mg), run(torch), strict=True):
        np.testing.assert_allclose(ours.detach().numpy(), theirs.detach().numpy(), rtol=1e-12)


@pytest.mark.parametrize("compiled", [False, True])
def test_saved_inputs_are_the_inputs(compiled):
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight, out := x * weight)
        return out

    def backward(ctx, g):
        x, w, out = ctx.saved_tensors
        is_right = w is weight and w.requires_grad and out.requires_grad and not x.requires_grad
        return None, g * x * w.scale * is_right

    weight, apply = nn.Parameter(mg.ones(2)), defined(forward=forward, backward=backward)
    weight.scale = 10
    loss = mg.compile(lambda x: apply(x, weight).sum(), disable=not compiled, fullgraph=True)
    for step in range(8):
        assert grad(loss(mg.full((2,), float(step))), weight)[0].tolist() == [10 * step] * 2


@pytest.mark.parametrize("shape", [(), (3,), (1, 3), (2, 1)])
def test_a_gradient_in_the_broadcast_shape_is_summed(torch, shape):
    def run(lib):
        x, bias = lib.arange(6.0).view(2, 3), lib.ones(shape, requires_grad=True)
        y = defined(lib, forward=lambda ctx, x, b: x + b, backward=lambda ctx, g: (g, g))(x, bias)
        return lib.autograd.grad(y.square().sum(), bias)

    assert_as_in_pytorch(torch, run)


def test_defaults_keywords_and_other_spellings(torch):
    def run(lib):
        apply = defined(
            lib,
            forward=lambda x, scale=3.0, shift=0.0: x * scale + shift,
            setup_context=lambda ctx, inputs, output: setattr(ctx, "scale", inputs[1]),
            vjp=lambda ctx, grads: (grads.pop() * ctx.scale, None, None),
            boxed_grads_call=True,
        )
        x = leaf(1.0, 2.0, lib=lib)
        return [y := apply(x) + apply(x, shift=1.0) * apply(x, scale=5.0), *lib.autograd.grad(y.sum(), x)]

    assert_as_in_pytorch(torch, run)


def test_what_would_be_ignored_is_refused():
    x = leaf(1.0)
    with pytest.raises(TypeError, match="use_x, which only a Functor uses"):
        defined(use_x=lambda x: x)
    with pytest.raises(TypeError, match="both backward and vjp"):
        defined(backward=lambda ctx, g: g, vjp=lambda ctx, g: g)
    with pytest.raises(TypeError, match="tensors in a dict would get no gradient"):
        defined(forward=lambda ctx, given: given["x"][0] * 2)({"x": [x]})
    with pytest.raises(TypeError, match="tensors in a container would get no gradient"):
        defined(forward=lambda ctx, x: [x * 2])(x)
    with pytest.raises(TypeError, match="keyword-only argument k"):
        defined(forward=lambda ctx, x, *, k: x * k)(x, k=2)
    with pytest.raises(TypeError, match="must define setup_context"):
        mg.vmap(defined(forward=lambda ctx, x: x * 2, vmap=lambda info, dims, x: (x, 0)))(x)


def product(lib):
    """Its three rules disagree, so that the results show which one ran."""

    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs[::-1])

    return defined(
        lib,
        forward=lambda x, y: x * y,
        setup_context=setup_context,
        backward=lambda ctx, g: (-g * ctx.saved_tensors[1], -g * ctx.saved_tensors[0]),
        jvp=lambda ctx, dx, dy: 2 * dx * ctx.saved_tensors[0] + 3 * dy * ctx.saved_tensors[1],
        generate_vmap_rule=True,
    )


TRANSFORMS = {
    "jvp": lambda t, f, x, y: t.jvp(f, (x, y), (y, x * x))[1],
    "one tangent": lambda t, f, x, y: t.jvp(lambda x: f(x, y).sin(), (x,), (y,))[1],
    "jacfwd": lambda t, f, x, y: t.jacfwd(f, 1)(x, y),
    "jacrev": lambda t, f, x, y: t.jacrev(f, 1)(x, y),
    "jvp of vmap": lambda t, f, x, y: t.jvp(t.vmap(f, (0, None)), (x, y[0]), (y, x[1]))[1],
    "vmap of jvp": lambda t, f, x, y: t.vmap(lambda a: t.jvp(f, (a, y[0]), (x[0], a))[1])(x),
    "grad of jvp": lambda t, f, x, y: t.grad(lambda x: t.jvp(f, (x, y), (y, x))[1].square().sum())(x),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_its_own_jvp_is_used(torch, name):
    def run(lib):
        x, y = (lib.tensor(np.array(each)) for each in ([1.0, 2.0, 3.0], [0.5, -1.0, 4.0]))
        return [TRANSFORMS[name](lib.func, product(lib), x, y)]

    assert_as_in_pytorch(torch, run)


def test_its_own_vmap_is_used():
    calls = []

    def vmap(info, in_dims, x, weight):
        calls.append((info.batch_size, in_dims, x.shape))
        return mg.tensor(x.numpy().T * weight.item()), 1

    apply = defined(
        forward=lambda x, weight: mg.tensor(x.numpy() * weight.item()),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
        backward=lambda ctx, g: (g * ctx.saved_tensors[1], g * ctx.saved_tensors[0]),
        vmap=vmap,
    )
    x, weight = mg.arange(6.0).view(3, 2), mg.tensor(2.0)
    slopes, y = mg.vmap(func.grad_and_value(lambda x, w: apply(x, w).sum(), 1), (0, None))(x, weight)
    assert (slopes.tolist(), y.tolist(), calls) == ([1, 5, 9], [2, 10, 18], [(3, (0, None), (3, 2))])


class Holder:
    def __init__(self, value):
        self.value = value


def slope(x):
    return 1 / (1 + x * x)


def saved(ctx):
    return ctx.saved_tensors[0]


def recomputed(ctx, g):
    with mg.enable_grad():
        x = saved(ctx).detach().requires_grad_()
        return grad(x[:].atan(), x, g, create_graph=True)


def written_by_numpy(ctx, x):
    array = (kept := mg.empty_like(x)).numpy()
    array[:] = slope(x.numpy())
    ctx.save_for_backward(kept)


def inner_graph(ctx, x):
    with mg.enable_grad():
        ctx.save_for_backward(inner := x.detach().requires_grad_(), inner.atan())


STATE = {}
#: Ways to write arctan: what forward keeps, and backward.
UNRECORDED = {
    "intermediate": (lambda ctx, x: ctx.save_for_backward(slope(x)), lambda ctx, g: g * saved(ctx)),
    "attribute": (lambda ctx, x: setattr(ctx, "kept", [slope(x)]), lambda ctx, g: g * ctx.kept[0]),
    "object": (lambda ctx, x: setattr(ctx, "kept", Holder(slope(x))), lambda ctx, g: g * ctx.kept.value),
    "closure": (lambda ctx, x: setattr(ctx, "kept", lambda g, y=x: g * slope(x.data)), lambda ctx, g: ctx.kept(g)),
    "detached input": (lambda ctx, x: setattr(ctx, "x", x.detach()), lambda ctx, g: g * slope(ctx.x)),
    "array": (lambda ctx, x: setattr(ctx, "kept", slope(x.numpy())), lambda ctx, g: g * ctx.kept),
    "number": (lambda ctx, x: setattr(ctx, "kept", slope(x).item()), lambda ctx, g: g * ctx.kept),
    "from NumPy": (lambda ctx, x: ctx.save_for_backward(mg.tensor(slope(x.numpy()))), lambda ctx, g: g * saved(ctx)),
    "edited": (lambda ctx, x: ctx.save_for_backward(x.new_ones(1).mul_(slope(x))), lambda ctx, g: g * saved(ctx)),
    "NumPy": (lambda ctx, x: ctx.save_for_backward(x), lambda ctx, g: g * mg.tensor(slope(np.asarray(saved(ctx))))),
    "item": (lambda ctx, x: ctx.save_for_backward(x), lambda ctx, g: g * slope(saved(ctx).item())),
    "data": (lambda ctx, x: ctx.save_for_backward(x), lambda ctx, g: g * slope(saved(ctx).data)),
    "no_grad": (lambda ctx, x: ctx.save_for_backward(x), lambda ctx, g: g * mg.no_grad(slope)(saved(ctx))),
    "gradient": (lambda ctx, x: ctx.save_for_backward(x), lambda ctx, g: g.detach() * slope(saved(ctx))),
    "global": (lambda ctx, x: STATE.update(kept=slope(x).detach()), lambda ctx, g: g * STATE["kept"]),
    "written by NumPy": (written_by_numpy, lambda ctx, g: g * saved(ctx)),
    "recomputed": (lambda ctx, x: ctx.save_for_backward(x), recomputed),
}


def arctan(keep, backward):
    return defined(forward=lambda ctx, x: (keep(ctx, x), x.atan())[1], backward=backward)


@pytest.mark.parametrize("name", UNRECORDED)
def test_a_second_derivative_that_the_tape_cannot_follow_is_refused(name):
    x = leaf(1.0)
    (first,) = grad(arctan(*UNRECORDED[name])(x) * x, x, create_graph=True)
    assert first.item() == pytest.approx(np.pi / 4 + 0.5)
    with pytest.raises(RuntimeError, match=r"Mine\.backward uses a value that the tape did not record"):
        grad(first, x)


def test_backward_may_walk_a_saved_graph():
    apply, x = arctan(inner_graph, lambda ctx, g: grad(ctx.saved_tensors[1], saved(ctx), g)), leaf(1.0)
    assert grad(apply(x), x)[0].item() == 0.5


def constant_output(ctx, x):
    ctx.save_for_backward(kept := x.exp())
    ctx.mark_non_differentiable(kept)
    return x.exp(), kept


@pytest.mark.parametrize(
    ("forward", "kept"),
    [(constant_output, saved), (lambda ctx, x: (STATE.setdefault("out", x.exp()), 0), lambda ctx: STATE.pop("out"))],
)
def test_an_output_that_is_not_on_the_tape_is_refused_too(forward, kept):
    apply, x = defined(forward=forward, backward=lambda ctx, g, _: g * kept(ctx)), leaf(0.5)
    (first,) = grad(apply(x)[0] * x, x, create_graph=True)
    with pytest.raises(RuntimeError, match="did not record"):
        grad(first, x)


def test_the_refusal_holds_in_a_replay_and_spares_what_does_not_need_it(replays):
    apply, x, weight = arctan(*UNRECORDED["intermediate"]), leaf(1.0), leaf(3.0)
    compiled = mg.compile(lambda x: apply(x) * weight, fullgraph=True)
    for _ in range(5):
        (first,) = grad(compiled(x), x, create_graph=True)
        assert grad(first, weight, retain_graph=True)[0].item() == 0.5
        with pytest.raises(RuntimeError, match="did not record"):
            grad(first, x)
    assert replays and func.jvp(apply, (x,), (weight,))[1].item() == 1.5


CONSTANTS = {
    "mask": lambda x: (x > 0).to(x.dtype),
    "bools": lambda x: x > 0,
    "sign": lambda x: x.sign() * 2.5,
    "stairs": lambda x: (x * 3).round() + x.floor(),
    "where": lambda x: mg.where(x > 0, 1.0, 0.1),
    "noise": lambda x: mg.rand_like(x),
    "table": lambda x: mg.tensor([2.0, 3.0]),
    "NumPy's mask": lambda x: mg.tensor(x.numpy() > 0),
}


@pytest.mark.parametrize("name", CONSTANTS)
def test_a_saved_constant_does_no_harm(name):
    def forward(ctx, x, act):
        ctx.save_for_backward(x, constant := CONSTANTS[name](x))
        ctx.shape, ctx.dtype, ctx.act = x.shape, x.dtype, act
        return x**3 * constant

    def backward(ctx, g):
        x, constant = ctx.saved_tensors
        with mg.no_grad():
            g.norm()  # as for a log
        return 3 * g * x**2 * constant, None

    assert gradgradcheck(defined(forward=forward, backward=backward), (leaf(0.6, -1.3), nn.ReLU()))


def test_numpy_functions_that_call_each_other_have_all_orders():
    def forward(ctx, x, y):
        ctx.save_for_backward(x, y)
        return mg.tensor(x.numpy() * y.numpy())

    mul = defined(forward=forward, backward=lambda ctx, g: tuple(mul(g, x) for x in ctx.saved_tensors[::-1]))
    assert gradgradcheck(lambda x: mul(mul(x, x), x), leaf(0.5, 2.0))
    x = mg.tensor([0.5, 2.0])
    assert mg.vmap(func.grad(func.grad(lambda x: mul(mul(x, x), x))))(x).tolist() == [3, 12]
