"""A replay or a cached trace is never stale, drops no side effect, and fails as the eager call would."""

import abc
import array
import collections
import contextlib
import contextvars
import copy
import dataclasses
import decimal
import enum
import functools
import gc
import io
import logging
import math
import operator
import os
import queue
import random
import re
import sys
import threading
import time
import types
import typing
import warnings
import weakref

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from minigrad.nn import functional as F
from tests.compiler.test_following import settled
from tests.compiler.test_values import assert_close, plain

pytestmark = pytest.mark.filterwarnings("error:compile")


# Each holder takes a function that reads the number, and gives another such function.


def on_an_instance(read):
    holder = type("Holder", (), {})()
    holder.read = read
    return lambda: holder.read()


def in_a_slot(read):
    holder = type("Holder", (), {"__slots__": ("read",), "__call__": lambda self: self.read()})()
    holder.read = read
    return holder


def on_a_class(read):
    class Holder(abc.ABC):  # noqa: B024
        inner = staticmethod(read)

        @classmethod
        def get(cls):
            return cls.inner()

    return type("Child", (Holder,), {}).get


def on_a_metaclass(read):
    return type("Meta", (type,), {"__call__": lambda cls: read()})("Holder", (), {})


def behind_a_property(read):
    holder = type("Holder", (), {"value": property(lambda self: read())})()
    return functools.partial(operator.attrgetter("value"), holder)


def behind_getattr(read):
    holder = type("Holder", (), {"__getattr__": lambda self, name: read()})()
    return lambda: holder.anything


def in_a_python_module(read):
    module = types.ModuleType("holder")
    module.read = read
    return lambda: module.read()


def in_other_globals(read):
    return eval("lambda: read()", {"read": read})


def on_a_layer(read):
    layer = nn.Identity()
    layer.register_forward_hook(lambda module, args, output: read())
    return functools.partial(layer, None)


def on_a_function(read):
    def holder():
        return holder.read()

    holder.read = read
    return holder


def behind_a_proxy(read):
    proxy = weakref.proxy(target := types.MethodType(lambda self: read(), "self"))
    ALIVE.append(target)
    return lambda: proxy.__call__()


def behind_a_weak_reference(read):
    ALIVE.append(target := lambda: read())
    reference = weakref.ref(target)
    return lambda: reference()()


def in_a_generator(read):
    @contextlib.contextmanager
    def block():
        yield read()

    def get():
        with block() as value:
            return value

    return get


def in_a_container(make, get):
    def hide(read):
        holder = make(read)
        return lambda: get(holder)()

    return hide


Pair = collections.namedtuple("Pair", "other read")
Record = dataclasses.make_dataclass("Record", ["read"])
ALIVE, NAME = [], "read"
HOLDERS = [
    *(on_an_instance, in_a_slot, on_a_class, on_a_metaclass, behind_a_property, behind_getattr, in_a_python_module),
    *(in_other_globals, on_a_layer, on_a_function, behind_a_proxy, behind_a_weak_reference, in_a_generator),
    lambda read: lambda inner=read: inner(),
    lambda read: lambda *, inner=read: inner(),
    lambda read: functools.partial(lambda inner: inner(), inner=read),
    lambda read: functools.partial(operator.call, read),
    mg.no_grad,
    in_a_container(lambda read: [read], operator.itemgetter(0)),
    in_a_container(lambda read: {read}, lambda held: next(iter(held))),
    in_a_container(lambda read: {1: read}.values(), lambda held: next(iter(held))),
    in_a_container(lambda read: {"a": read}.get, lambda held: held("a")),
    in_a_container(lambda read: collections.deque([read]), lambda held: held[-1]),
    in_a_container(lambda read: collections.ChainMap({}, {"a": read}), lambda held: held["a"]),
    in_a_container(lambda read: collections.UserDict(a=read), lambda held: held.get("a")),
    in_a_container(lambda read: collections.OrderedDict(a=read), lambda held: held["a"]),
    in_a_container(collections.defaultdict, lambda held: held.default_factory),
    in_a_container(lambda read: types.MappingProxyType({"a": read}), lambda held: held["a"]),
    in_a_container(lambda read: types.SimpleNamespace(a=read), lambda held: vars(held)["a"]),
    in_a_container(lambda read: Pair(0, read), lambda held: held._replace(other=1).read),
    in_a_container(Record, lambda held: dataclasses.replace(held).read),
    in_a_container(Record, lambda held: getattr(held, "READ".lower())),
    in_a_container(lambda read: functools.partial(lambda _: Record(read)), lambda held: getattr(held("a"), NAME)),
    in_a_container(lambda read: enum.Enum("Holder", {"A": (read,)}), lambda held: held.A.value[0]),
    in_a_container(lambda read: functools.cache(lambda: read), lambda held: held()),
    in_a_container(lambda read: functools.lru_cache(4)(lambda: read), lambda held: held()),
]


def attribute_of(holder):
    holder.scale = 1.0
    return lambda: holder.scale, functools.partial(setattr, holder, "scale")


def item_of(holder, key=0):
    return lambda: float(holder[key]), functools.partial(operator.setitem, holder, key)


def a_variable():
    def change(value):
        nonlocal scale
        scale = value

    scale = 1.0
    return lambda: scale, change


def a_default():
    def read(scale=1.0):
        return scale

    return lambda: read(), lambda value: setattr(read, "__defaults__", (value,))


def a_constant():
    def read():
        return 1.0

    return read, lambda value: setattr(read, "__code__", eval(f"lambda: {value}").__code__)


def a_format_string():
    holder = type("Holder", (), {})()
    return lambda: float("{0.scale}".format(holder)), attribute_of(holder)[1]  # noqa: UP030, UP032


def a_pattern():
    def read():
        match holder:
            case Record(scale):
                return scale

    holder = Record(1.0)
    return read, functools.partial(setattr, holder, "read")


def a_registration():
    base, kind = type("Base", (abc.ABC,), {}), type("Kind", (), {})
    return lambda: 1.0 + issubclass(kind, base), lambda value: base.register(kind)


def the_environment():
    os.environ["MINIGRAD_TEST_SCALE"] = "1"
    return lambda: float(os.getenv("MINIGRAD_TEST_SCALE")), lambda value: os.environ.update(
        MINIGRAD_TEST_SCALE=str(value)
    )


def a_context_variable():
    variable = contextvars.ContextVar("scale", default=1.0)
    return variable.get, variable.set


def a_stream():
    stream = io.StringIO("1")
    return lambda: float(stream.getvalue()), lambda value: (stream.seek(0), stream.write(str(value)))


def a_queue():
    items = queue.SimpleQueue()
    return lambda: 1.0 + items.qsize(), items.put


def the_decimal_context():
    context = decimal.Context(prec=1)
    return lambda: float(context.prec), lambda value: setattr(context, "prec", int(value))


def a_computed_global():
    namespace = {"scale": 1.0}
    return eval("lambda: globals()['SCALE'.lower()]", namespace), item_of(namespace, "scale")[1]


#: Each gives a function that reads 1, and one that makes it read 2.
GUARDED = {
    "instance": lambda: attribute_of(type("Holder", (), {})()),
    "slot": lambda: attribute_of(type("Holder", (), {"__slots__": ("scale",)})()),
    "class": lambda: attribute_of(type("Holder", (abc.ABC,), {})),
    "module": lambda: attribute_of(types.ModuleType("holder")),
    "layer": lambda: attribute_of(nn.ReLU()),
    "tensor": lambda: attribute_of(mg.ones(1)),
    "thread": lambda: attribute_of(threading.local()),
    "list": lambda: item_of([1.0]),
    "counter": lambda: item_of(collections.Counter(a=1), "a"),
    "array": lambda: item_of(array.array("d", [1])),
    "numpy": lambda: item_of(np.ones(1)),
    **{each.__name__: each for each in (a_variable, a_default, a_constant, a_format_string, a_pattern)},
    **{each.__name__: each for each in (a_registration, the_environment)},
}
REFUSED = {
    each.__name__: each for each in (a_context_variable, a_stream, a_queue, the_decimal_context, a_computed_global)
}


@pytest.fixture(autouse=True)
def restored(monkeypatch):
    monkeypatch.setenv("MINIGRAD_TEST_SCALE", "1")
    yield
    ALIVE.clear()


def check_follows(transform, read, change):
    function, x = transform(lambda x: x * read()), mg.ones(2)
    assert [function(x).tolist() for _ in range(7)] == [[1, 1]] * 7
    change(2.0)
    assert [function(x).tolist() for _ in range(5)] == [[2, 2]] * 5


@pytest.mark.parametrize("source", GUARDED)
def test_state_that_is_guarded(source, replays):
    check_follows(mg.compile(fullgraph=True), *GUARDED[source]())
    assert len(replays) >= 4
    check_follows(mg.fuse, *GUARDED[source]())


@pytest.mark.parametrize("source", REFUSED)
def test_state_that_is_refused(source, replays):
    with pytest.warns(UserWarning, match=r"compile: at .*the code uses \w+"):
        check_follows(mg.compile, *REFUSED[source]())
    assert not replays
    check_follows(mg.fuse, *REFUSED[source]())


@pytest.mark.parametrize("index", range(len(HOLDERS)))
def test_each_holder_is_replayed(index, replays):
    read, change = a_variable()
    check_follows(mg.compile(fullgraph=True), HOLDERS[index](read), change)
    assert len(replays) >= 4


@pytest.mark.parametrize("transform", [mg.compile, mg.fuse], ids=["compile", "fuse"])
def test_a_number_behind_a_random_chain_of_holders(transform, replays):
    warnings.filterwarnings("ignore", "compile")
    sources, replayed = [*GUARDED.values(), *REFUSED.values()], 0
    for seed in range(100):
        choice, before = random.Random(seed), len(replays)
        read, change = choice.choice(sources)()
        for hide in choice.choices(HOLDERS, k=choice.randint(1, 5)):
            read = hide(read)
        check_follows(transform, read, change)
        replayed += len(replays) > before
    assert transform is mg.fuse or replayed > 60


@pytest.mark.parametrize(
    ("loss", "name", "value"), [(nn.CrossEntropyLoss, "label_smoothing", 0.3), (nn.MSELoss, "reduction", "sum")]
)
def test_a_setting_of_a_built_in_loss(loss, name, value, replays):
    loss, x, y = loss(), mg.randn(3, 4), mg.rand(3, 4).softmax(-1)
    compiled, before = settled(lambda: loss(x, y), fullgraph=True), loss(x, y)
    setattr(loss, name, value)
    assert_close([compiled() for _ in range(4)], [loss(x, y)] * 4, 1e-6)
    assert len(replays) >= 2 and not mg.allclose(before, loss(x, y))


def test_class_attributes_by_computed_names():
    config = type("Config", (), {"a": 0.25, "b": 0.75})
    check_follows(
        mg.compile(fullgraph=True),
        lambda: sum(getattr(config, name) for name in "ab"),
        lambda _: setattr(config, "a", 1.25),
    )


def test_a_subclass_of_random_is_not_frozen():
    source, twin = (type("Source", (random.Random,), {})(3) for _ in range(2))
    compiled = mg.compile(lambda x: x * (source.random() > 0.05))
    with pytest.warns(UserWarning, match="uses source"):
        assert [compiled(mg.ones(1)).item() for _ in range(60)] == [twin.random() > 0.05 for _ in range(60)]


def test_patches_of_minigrad(monkeypatch):
    layer, x = nn.Identity(), mg.ones(1)
    for owner, name in [(F, "softmax"), (nn.Identity, "forward"), (mg.Tensor, "exp"), (mg.Tensor, "__neg__")]:
        function = lambda: F.softmax(x, 0) + layer(x).exp() + -x  # noqa: E731
        compiled, before = settled(function, fullgraph=True), function()
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, lambda *args, **kwargs: x * 5)
            assert compiled().item() == function().item() != before.item()


def test_an_attribute_that_becomes_a_parameter():
    model = type("Model", (nn.Module,), {})()
    model.first, model.later = nn.Parameter(mg.ones(1)), [0]
    compiled = settled(lambda: sum(model.parameters()), fullgraph=True)
    model.later = nn.Parameter(mg.ones(1))
    assert compiled().item() == 2


def test_a_dataclass_that_only_a_transform_looks_into():
    batch = dataclasses.make_dataclass("Batch", ["inputs"])(mg.ones(2))
    compiled = settled(lambda: mg.vmap(plain)(batch), fullgraph=True)
    batch.inputs = mg.zeros(2)
    assert compiled().inputs.tolist() == [0, 0]


def test_objects_that_become_one():
    first, second = types.SimpleNamespace(x=mg.zeros(1)), types.SimpleNamespace(x=mg.zeros(1))

    def function(a, b):
        a.x = a.x + 1
        return b.x * 1

    compiled = settled(function, first, second, fullgraph=True)
    assert compiled(first, first).item() == 5


def test_the_word_state_does_not_expose_an_optimizer(replays):
    model, batch = nn.Linear(2, 1), collections.namedtuple("Batch", "state reward")
    optimizer, average = mg.optim.Adam(model.parameters()), copy.deepcopy(model)

    @mg.compile(fullgraph=True)
    def step(batch):
        optimizer.zero_grad()
        F.mse_loss(model(batch.state), batch.reward).backward()
        optimizer.step()
        for mean, x in zip(average.state_dict().values(), model.state_dict().values()):
            mean.lerp_(x, 1.0)

    for _ in range(7):
        step(batch(mg.randn(3, 2), mg.randn(3, 1)))
    assert len(replays) == 4 and mg.allclose(average.weight, model.weight)


@pytest.mark.parametrize(
    "get", [lambda x: x.param_groups, lambda x: vars(x)["param_groups"], operator.attrgetter("param_groups")]
)
def test_every_way_to_an_optimizers_numbers_is_followed(get):
    optimizer = mg.optim.SGD([mg.ones(1, requires_grad=True)], lr=1.0)
    check_follows(
        mg.compile(fullgraph=True), lambda: get(optimizer)[0]["lr"], item_of(optimizer.param_groups[0], "lr")[1]
    )


@pytest.mark.parametrize("transform", [mg.compile, mg.fuse], ids=["compile", "fuse"])
@pytest.mark.parametrize("name", ["print", "sys.stdout", "logger", "warnings.warn", "time.sleep", "save"])
def test_no_side_effect_is_dropped(name, transform, capsys, tmp_path, monkeypatch):
    logger, path, count = logging.Logger("steps"), str(tmp_path / "file"), 0
    logger.addHandler(logging.StreamHandler(sys.stdout))
    monkeypatch.setattr(time, "sleep", functools.partial(print, "step"))
    effect = {
        "print": lambda: print("step"),
        "sys.stdout": lambda: sys.stdout.write("step"),
        "logger": lambda: logger.warning("step"),
        "warnings.warn": lambda: warnings.warn("step", stacklevel=1),
        "time.sleep": lambda: time.sleep(0),
        "save": lambda: mg.save({"step": 1}, path),
    }[name]
    function = transform(lambda x: (effect(), x + 1)[1])
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for _ in range(8):
            function(mg.ones(1))
            if os.path.exists(path):
                count += os.remove(path) is None
    messages = [str(each.message) for each in seen]
    assert count + capsys.readouterr().out.count("step") + messages.count("step") == 8
    assert sum(bool(re.match(r"compile: at .*test_guards.py:\d+", each)) for each in messages) == (
        transform is mg.compile
    )


def test_lines_that_do_not_run_do_no_harm(replays, capsys):
    options, logger = {"verbose": False}, logging.getLogger("quiet")

    def function(x):
        logger.debug("step")
        if options["verbose"]:
            print(time.time())
        return x * math.sqrt(np.prod(x.shape))

    compiled = settled(function, mg.ones(4), fullgraph=True)
    assert [compiled(mg.ones(4)).tolist() for _ in range(2)] == [[2] * 4] * 2 and replays
    options["verbose"] = True
    compiled(mg.ones(4))
    assert capsys.readouterr().out


def test_a_first_call_that_prints_does_no_harm(replays):
    cache = {}

    def function(x):
        if not cache:
            print("building")
            cache["table"] = mg.arange(2.0)
        return x + cache["table"]

    compiled = mg.compile(function, fullgraph=True)
    assert [compiled(mg.ones(2)).tolist() for _ in range(6)] == [[1, 2]] * 6 and replays


def test_another_tracer_goes_on():
    def trace(frame, event, arg):
        lines.extend([frame.f_lineno] if frame.f_code is function.__code__ and event == "line" else [])
        return trace

    def function(x):
        return x * read()

    lines, before, (read, change) = [], sys.gettrace(), a_variable()
    sys.settrace(trace)
    try:
        compiled = settled(function, mg.ones(1), fullgraph=True)
        assert sys.gettrace() is trace
    finally:
        sys.settrace(before)
    change(2.0)
    assert len(lines) == 3 and compiled(mg.ones(1)).item() == 2


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Embedding(5, 4), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Linear(4, 3))
        self.last, self.finished = mg.zeros(4, 3), mg.zeros(())

    def forward(self, ids):
        self.last = self.layers(ids).detach()
        return self.layers(ids)


def run_with_errors(compile, clearing, catches):
    """Everything that a training loop leaves behind, after each of its steps. Some have a bad id or label."""
    mg.manual_seed(0)
    model, history = Classifier().double(), []
    optimizer = mg.optim.Adam(model.parameters())

    caught = IndexError if catches else KeyError

    def part(ids, labels):
        if clearing == "first":
            optimizer.zero_grad()
        loss = F.cross_entropy(model(ids), labels)
        if clearing == "late":
            optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss

    @compile
    def step(ids, labels):
        try:
            return part(ids[0], labels[0]) + part(ids[1], labels[1])
        except caught:
            return mg.tensor(-1.0)
        finally:
            model.finished += 1

    for turn in range(14):
        batch = [mg.randint(3, (2, 4)), mg.randint(3, (2, 4))]
        if turn in (6, 8, 10, 12):
            batch[turn // 10][turn // 2 % 2, 0] = 9
        try:
            history.append(step(*batch))
        except IndexError as error:
            assert "index 9 is out of range" in str(error) and not catches
        history += [x.clone() for x in (*model.state_dict().values(), model.last, model.finished, mg.rand(1))]
        history += [mg.zeros(0) if p.grad is None else p.grad.clone() for p in model.parameters()]
        history += [mg.tensor(x["step"]) for x in optimizer.state.values()]
    return history


@pytest.mark.parametrize("catches", [False, True], ids=["raises", "catches"])
@pytest.mark.parametrize("clearing", ["first", "late", "never"])
def test_an_error_leaves_what_the_eager_call_leaves(clearing, catches, replays):
    actual = run_with_errors(mg.compile, clearing, catches)
    assert len(replays) >= 7
    assert_close(actual, run_with_errors(plain, clearing, catches), 1e-6)


@pytest.mark.parametrize(
    ("function", "bad", "error"),
    [
        (lambda x: 7 // x, 0, ZeroDivisionError),
        (lambda x: 2**x, -1, ValueError),
        (lambda x: mg.multinomial(x.float(), 1), 0, ValueError),
        (lambda x: mg.bernoulli(x.float()), 2, ValueError),
        (lambda x: mg.zeros(2).index_add(0, x, x.float()), 2, IndexError),
    ],
)
def test_every_kind_of_error_can_be_caught_inside(function, bad, error, replays):
    calls = mg.zeros(())

    def catching(x):
        calls.add_(1)
        try:
            return function(x)
        except error:
            return None

    compiled = settled(catching, mg.tensor([1]), fullgraph=True)
    assert compiled(mg.tensor([bad])) is None
    assert calls.item() == 5 and len(replays) == 2


@pytest.mark.parametrize("inside", [True, False], ids=["whole step", "forward"])
def test_plans_keep_no_model_or_optimizer_alive(inside, replays):
    def step(model, optimizer, x):
        loss = model(x).sum()
        if inside:
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return loss, model

    compiled, references = mg.compile(step, fullgraph=True), []
    for _ in range(3):
        model = nn.Sequential(nn.Linear(2, 2), nn.Dropout(0.1))
        model[0].register_full_backward_hook(lambda module, inputs, outputs: None)
        optimizer = mg.optim.Adam(model.parameters())
        for _ in range(7):
            loss, returned = compiled(model, optimizer, mg.ones(2, requires_grad=True))
            assert returned is model and (inside or loss.backward() is None)
        references += map(weakref.ref, (model, model[0], optimizer, model[0].weight, model[0].weight._array))
    del model, optimizer, loss, returned
    gc.collect()
    assert len(replays) >= 9 and [each() for each in references] == [None] * 15


@pytest.mark.parametrize("create_graph", [False, True])
def test_what_backward_leaves_on_ctx_is_there_for_the_next_pass(create_graph, replays):
    class Counting(mg.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.passes = 0
            return x * 1

        @staticmethod
        def backward(ctx, grad):
            ctx.passes += 1
            return grad * ctx.passes

    function, x = mg.compile(lambda x: Counting.apply(x).sum(), fullgraph=True), mg.ones(1, requires_grad=True)
    for _ in range(6):
        y = function(x)
        grads = [
            mg.autograd.grad(y, x, retain_graph=keep, create_graph=create_graph)[0] for keep in (True, True, False)
        ]
        assert mg.cat(grads).tolist() == [1, 2, 3]
    assert replays


def test_the_garbage_collector_is_no_part_of_the_function(replays):
    runs, thresholds = [], gc.get_threshold()
    gc.callbacks.append(lambda phase, info: runs.append(time.time()))
    gc.set_threshold(20)
    try:
        settled(lambda: mg.ones(2) * 2, fullgraph=True)()
    finally:
        gc.callbacks.pop()
        gc.set_threshold(*thresholds)
    assert runs and replays and gc.isenabled()


def test_a_guard_leaves_a_protocol_as_it_is():
    @typing.runtime_checkable
    class Real(typing.Protocol):
        def __float__(self): ...

    compiled = mg.compile(lambda x: x * (Real is not None))
    assert [compiled(mg.ones(1)).item() for _ in range(4)] == [1] * 4 and isinstance(1.0, Real)
