"""Objects whose pickles a release stored in `fixtures/`. Running this file with that release writes them.

`names` refers to every public class, function and method, so it holds each path that a pickle can name.
"""

import importlib
import pickle
import sys
from contextlib import suppress
from pathlib import Path

import minigrad as mg
from minigrad import nn, ops
from minigrad.nn import functional as F
from minigrad.optim import lr_scheduler as schedules
from minigrad.utils import data

FIXTURES = Path(__file__).parent / "fixtures"
PUBLIC = """ops autograd autograd.functional nn nn.functional nn.init nn.utils nn.utils.rnn optim optim.lr_scheduler
    utils.data utils.checkpoint cuda models distributed func profiler amp linalg special"""


def names():
    """For each public name that the release can pickle, that pickle."""
    found = {f"Tensor.{name}": getattr(mg.Tensor, name) for name in dir(mg.Tensor) if not name.startswith("_")}
    for path in ("", *(f"{each}." for each in PUBLIC.split())):
        with suppress(ImportError):  # the first release lacks some
            module = importlib.import_module(f"minigrad.{path}".rstrip("."))
            found |= {path + name: getattr(module, name) for name in getattr(module, "__all__", ())}
    stored = {}
    for name, value in found.items():
        with suppress(pickle.PicklingError, AttributeError, TypeError):
            stored |= {name: pickle.dumps(value)} if callable(value) else {}
    return stored


def sequence():
    return mg.linspace(-2, 2, 8).view(1, 2, 4)


def callables():
    """Modules, functors, fused and compiled functions, and methods, each of which takes `sequence()`."""
    x = sequence()
    layers = [nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2), nn.GroupNorm(1, 2), nn.MaxPool1d(2), nn.LayerNorm(4)]
    layers += [nn.Upsample(scale_factor=2), nn.Hardtanh(), nn.TransformerEncoderLayer(4, 2, 2), nn.BertLayer(4, 2, 2)]
    layers += [mg.compile(nn.Linear(4, 2)), nn.BertMLP(4, 2, activation=mg.fuse(F.silu))]
    functors = [ops.GeluFunctor("tanh"), ops.LeakyReluFunctor(0.3), ops.EluFunctor(2.0), ops.ExpFunctor()]
    functions = [mg.fuse(F.mish), mg.fuse(mg.Tensor.sin), mg.compile(F.relu), mg.cos, F.softsign, F.normalize]
    methods = [mg.Tensor.relu, mg.Tensor.flatten, mg.Tensor.sum, mg.Tensor.argsort, mg.Tensor.clone, mg.Tensor.exp_]
    methods += [x.mul, x.mT.matmul, nn.Linear(4, 3).forward, ops.TanhFunctor().use_x]
    return layers + functors + functions + methods


def outputs(found):
    mg.manual_seed(1)
    return [each(sequence()).tolist() for each in found]


def runs():
    """Each optimizer and several schedules, three steps into training."""
    optimizers = [mg.optim.AdamW, mg.optim.Adam, mg.optim.RMSprop, mg.optim.Adagrad, mg.optim.Adadelta]
    optimizers.append(lambda params: mg.optim.SGD(params, 0.1, momentum=0.9))
    shapes = [
        lambda o: schedules.CosineAnnealingLR(o, 10),
        lambda o: schedules.StepLR(o, 2),
        lambda o: schedules.OneCycleLR(o, 0.1, 20, cycle_momentum=False),
        lambda o: schedules.SequentialLR(o, [schedules.LinearLR(o), schedules.ExponentialLR(o, 0.9)], [4]),
        lambda o: schedules.ChainedScheduler([schedules.ConstantLR(o), schedules.ExponentialLR(o, 0.5)]),
        lambda o: schedules.MultiStepLR(o, [1, 4]),
    ]
    found = []
    for make, shape in zip(optimizers, shapes):
        model, generator = nn.Linear(4, 2), mg.Generator().manual_seed(4)
        loader = data.DataLoader(data.TensorDataset(mg.randn(6, 4)), 2, shuffle=True, generator=generator)
        optimizer = make(model.parameters())
        found.append((model, optimizer, shape(optimizer), loader, nn.MSELoss()))
        trained(*found[-1])
    return found


def trained(model, optimizer, schedule, loader, loss):
    """The weights after one more epoch."""
    for (x,) in loader:
        optimizer.zero_grad()
        loss(model(x), x[:, :2]).backward()
        optimizer.step()
        schedule.step()
    return model.weight.tolist()


if __name__ == "__main__":
    release = sys.argv[1]
    (FIXTURES / f"names-{release}.pickle").write_bytes(pickle.dumps(names()))
    if release != "v1":  # `released.py` wrote the first release's objects
        mg.manual_seed(0)
        values = [mg.Generator().manual_seed(5), mg.ones(2, 3).shape, mg.ones(2, 2).max(0), mg.device("cuda:1")]
        values += [mg.channels_last, mg.GradScaler("cpu", 8.0), mg.no_grad(), nn.Buffer(mg.ones(1), persistent=False)]
        stored = pickle.dumps((callables(), runs(), values))
        functions, training, _ = pickle.loads(stored)
        expected = outputs(functions), [trained(*run) for run in training]
        (FIXTURES / f"objects-{release}.pickle").write_bytes(pickle.dumps((stored, expected)))
