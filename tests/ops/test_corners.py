"""Every row of the op table on the inputs that ops forget: other dtypes, no axes, no elements, extreme sizes."""

import inspect
import re
import sys
import traceback

import numpy as np
import pytest

import minigrad as mg
from minigrad.engine.mode import Observer, observing
from minigrad.kernels.kernel import cpu_target
from minigrad.nn import functional as F
from tests.op_table import TABLE, results

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
every_row = pytest.mark.parametrize("row", TABLE, ids=lambda row: row.name)
TABLES = [module for name, module in sys.modules.items() if re.fullmatch(r"tests\.\w+_table", name)]


def on_floats(change):
    return lambda x: change(x) if x.dtype.kind == "f" else x


VARIANTS = {
    "as it is": lambda x: x,
    "bool": on_floats(lambda x: x > 0.6),
    "int64": on_floats(lambda x: np.where(x > 0, np.ceil(2 * x), np.floor(2 * x)).astype(np.int64)),
    "uint8": on_floats(lambda x: (abs(x) * 9 + 1).astype(np.uint8)),
    "0-d": lambda x: x.flat[0] if x.dtype.kind == "f" else x.flat[0] * x.dtype.type(0),
    "no rows": lambda x: x[:0] if x.ndim else x,
    "no columns": lambda x: x[..., :0] if x.ndim else x,
}
#: Where PyTorch has a result, and minigrad refuses or gives another on purpose.
DIFFERENT = {("pow", "int64"), ("threshold", "int64"), ("threshold", "uint8"), ("soft labels", "no columns")}
DIFFERENT |= {("hardtanh", "int64"), ("pairwise_distance", "uint8"), ("avg_pool2d", "int64")}
DIFFERENT |= {(f"attention {kind}", f"no {axis}") for kind in ("bias", "mask") for axis in ("rows", "columns")}
#: The rows whose own code converts to the input's dtype, or overflows it between two ops.
NARROWING = {"cast", "noise", "pow", "small powers"}


@pytest.fixture(autouse=True, scope="module")
def without_compiling():
    with cpu_target("numpy"):
        yield


def is_deliberate(error):
    """Whether a `raise` of ours made an error, so that it has a message for users."""
    place = traceback.extract_tb(error.__traceback__)[-1]
    return place.filename.startswith(mg.__path__[0]) and place.line.startswith("raise")


def in_minigrad(function, *args, **kwargs):
    """The results, or None if they are refused in so many words."""
    try:
        return results(function(*args, **kwargs))
    except Exception as error:
        if not is_deliberate(error):
            raise
        return None


def in_pytorch(torch, function, *args, **kwargs):
    """The results of the same code with PyTorch's names in the place of ours, or None if it has none."""
    with pytest.MonkeyPatch.context() as patch:
        for ours, theirs in (mg, torch), (F, torch.nn.functional):
            if getattr(ours, name := getattr(function, "__name__", ""), None) is function:
                function = getattr(theirs, name, None)
            for table in TABLES:
                for name in [name for name, value in vars(table).items() if value is ours]:
                    patch.setattr(table, name, theirs)
        try:
            found = results(function(*args, **kwargs))
        except Exception:
            return None
    return found if all(map(torch.is_tensor, found)) else None


def facts(y, inputs):
    aliases = [np.shares_memory(y.numpy(), x.numpy()) for x in inputs]
    return tuple(y.shape), str(y.dtype).removeprefix("torch."), aliases


def assert_same(ours, inputs, theirs, their_inputs):
    assert [facts(y, inputs) for y in ours] == [facts(y, their_inputs) for y in theirs]
    for got, want in zip(ours, theirs):
        assert got.is_contiguous() or not want.is_contiguous()
        np.testing.assert_allclose(got.double().numpy(), want.double().numpy(), rtol=1e-4, atol=1e-5)


@every_row
def test_corners_are_pytorchs_or_are_refused_in_words(row, torch):
    for variant in VARIANTS:
        try:
            check_corner(row, variant, torch)
        except Exception as error:
            error.add_note(f"The inputs were: {variant}")
            raise


def check_corner(row, variant, torch):
    arrays = [np.array(VARIANTS[variant](np.asarray(x))) for x in row.arrays()]
    inputs, their_inputs = ([lib.tensor(x) for x in arrays] for lib in (mg, torch))
    is_random = "dropout" in row.name or "noise" in row.name
    theirs = None if is_random or (row.name, variant) in DIFFERENT else in_pytorch(torch, row.function, *their_inputs)
    if theirs is None:
        in_minigrad(row.function, *inputs)
    else:
        assert_same(results(row.function(*inputs)), inputs, theirs, their_inputs)


@every_row
def test_integers_and_bools_count_as_the_numbers_that_they_are(row):
    for variant in ("bool", "int64", "uint8"):
        arrays = [(np.asarray(x), VARIANTS[variant](np.asarray(x))) for x in row.arrays()]
        got = in_minigrad(row.function, *(mg.tensor(x) for _, x in arrays))
        if got is not None and row.name not in NARROWING:
            wanted = results(row.function(*(mg.tensor(x.astype(original.dtype)) for original, x in arrays)))
            for y, want in zip(got, wanted):
                if y.is_floating_point() or variant == "int64":
                    np.testing.assert_allclose(y.double(), want.double(), rtol=1e-4, atol=1e-4, err_msg=variant)


class Names(Observer):
    names = ""

    def applied(self, op, *_):
        self.names += f" {op.name}"


@every_row
@pytest.mark.parametrize(("dtype", "scale"), [(mg.float16, 150), (mg.float16, 2e-4), (mg.float32, 2e19)], ids=str)
def test_a_result_that_fits_is_not_lost_on_the_way(row, dtype, scale):
    def run(wide):
        arrays = [np.asarray(x) for x in row.arrays()]
        inputs = [mg.tensor(x * scale, dtype).to(wide) if x.dtype.kind == "f" else mg.tensor(x) for x in arrays]
        found = in_minigrad(row.function, *inputs) or ()
        assert all(y.dtype == wide for y in found if y.is_floating_point()) or row.name == "cast"
        return [y.double().numpy() for y in found]

    with observing(log := Names()):
        wanted = run(mg.float64)
    if dtype == mg.float32 and re.search("matmul|linear|attention|conv|dot|kl_div|lambda", row.name + log.names):
        return  # sums of products are float32 sums, in which terms that would cancel can overflow
    for got, want in zip(run(dtype), wanted, strict=True):
        if (fits := abs(want) < mg.finfo(dtype).max / 2).any():
            np.testing.assert_allclose(got[fits], want[fits], rtol=0.01, atol=0.01 * abs(want[fits]).max() + 1e-7)


def taking(keyword):
    """The names of the functions of one tensor that take this keyword."""
    functions = {name: vars(mg).get(name) for name in mg.__all__}
    signatures = {name: inspect.signature(f).parameters for name, f in functions.items() if inspect.isfunction(f)}
    return [name for name, each in signatures.items() if keyword in each and "input" in each]


@pytest.mark.parametrize("name", sorted({*taking("dim"), *taking("dims")}))
def test_an_empty_tuple_of_dims_means_what_it_does_in_pytorch(name, torch):
    inputs, their_inputs = ([lib.arange(6.0).view(2, 1, 3)] for lib in (mg, torch))
    theirs = in_pytorch(
        torch, getattr(mg, name), *their_inputs, **{(keyword := "dim" + "s" * (name in taking("dims"))): ()}
    )
    if theirs is not None:
        assert_same(results(getattr(mg, name)(*inputs, **{keyword: ()})), inputs, theirs, their_inputs)


@pytest.mark.parametrize("name", taking("dtype"))
def test_the_dtype_is_the_one_asked_for(name):
    required = {"full_like": {"fill_value": 1}, "randint_like": {"high": 3}}
    settings = {"dim": 0} if name in taking("dim") else required.get(name, {})
    for source in (mg.ones(2, 2), mg.ones(2, 2).bool()):
        assert getattr(mg, name)(source, dtype=mg.float64, **settings).dtype == mg.float64
        found = in_minigrad(getattr(mg, name), source, dtype=mg.int32, **settings)
        assert found is None or found[0].dtype == mg.int32
