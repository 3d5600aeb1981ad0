"""How many calls the device gets, and that sharing launches changes no result."""

import numpy as np
import pytest

import minigrad as mg
from minigrad import models, nn
from minigrad.nn import functional as F

from .programs import DECODERS, ENCODERS, batch, bert_step, built


def calls_of(machine, function, warm=1):
    for _ in range(warm + 1):
        machine.forget()
        function()
    return list(machine.calls)


@pytest.mark.parametrize(("mode", "most"), [(None, 1010), ("default", 700), ("reduce-overhead", 2)])
def test_a_step_of_berts_twelve_layers(mode, most, machine):
    """With BERT-base's shape in all but the widths, and so with as many launches."""
    config = models.BertConfig(vocab_size=302, hidden_size=96, intermediate_size=384)
    model = models.BertForMaskedLM(config).to("cuda").train()
    step = mg.compile(bert_step(model, mg.optim.AdamW(model.parameters()), True), mode=mode, disable=mode is None)
    ids = mg.ones(32, 8, dtype=mg.int64, device="cuda")
    with machine.rehearsal():
        calls = calls_of(machine, lambda: step(ids, ids), warm=4)
    assert 0 < len(calls) <= most
    assert calls == ["upload", "graph"] if most == 2 else set(calls) == {"kernel", "product", "upload"}


def weights(count, device="cuda", dtype=None):
    made = [mg.randn(4 + index, 8, dtype=dtype, device=device, requires_grad=True) for index in range(count)]
    for weight in made:
        weight.grad = mg.randn_like(weight)
    return made


def by_hand(parameters):
    with mg.no_grad():
        for p in parameters:
            p.mul_(0.9).sub_(p.grad, alpha=0.1)


@pytest.mark.parametrize(
    "work",
    [
        lambda parameters: mg.optim.AdamW(parameters).step,
        lambda parameters: lambda: nn.utils.clip_grad_value_(parameters, 0.1),
        lambda parameters: mg.compile(mg.optim.SGD(parameters, momentum=0.9).step),
        lambda parameters: mg.compile(lambda: by_hand(parameters)),
    ],
    ids=["adamw", "clipping values", "compiled sgd", "a compiled loop"],
)
def test_all_parameters_are_updated_in_one_launch(work, machine):
    assert calls_of(machine, work(weights(30)), warm=4) == ["upload", "kernel"]


NORMS = pytest.mark.parametrize(
    ("p", "dtype"), [(2, mg.float32), (2, mg.float64), (1, mg.bfloat16), (3, mg.float32), (np.inf, mg.float32)]
)


@NORMS
def test_clipping_takes_as_many_launches_for_more_parameters(p, dtype, machine):
    def calls(copies):
        parameters = [weight for _ in range(copies) for weight in weights(3, dtype=dtype)]
        return calls_of(machine, lambda: nn.utils.clip_grad_norm_(parameters, 1.0, p))

    assert calls(4) == calls(40)


@NORMS
def test_clipping_finds_the_norm_of_all_elements(p, dtype, gpu):
    shapes = [(5, 8), (9, 8), (7,), (), (0, 3), (2, 3, 4), (3, 700)]
    parameters = [mg.zeros(shape, dtype=dtype, device=gpu.name, requires_grad=True) for shape in shapes]
    for weight in parameters:
        weight.grad = mg.randn_like(weight)
    elements = np.concatenate([weight.grad.double().cpu().numpy().ravel() for weight in parameters])
    found = nn.utils.clip_grad_norm_(parameters, 1.0, p).item()
    assert found == pytest.approx(np.linalg.norm(elements, p), rel=1e-14 if dtype == mg.float64 else 1e-7)


def test_tensors_that_share_memory_are_updated_in_turn(gpu):
    whole = mg.zeros(8, device=gpu.name)
    parameters = [whole[:8].requires_grad_() for _ in range(5)]
    for p in parameters:
        p.grad = mg.ones_like(p)
    optimizer = mg.optim.SGD(parameters, lr=1)
    assert gpu.machine is None or calls_of(gpu.machine, optimizer.step, warm=0) == ["kernel"] * 5
    gpu.machine or optimizer.step()
    assert whole.tolist() == [-5] * 8


def test_an_odd_parameter_leaves_the_others_their_one_launch(machine):
    parameters = [*weights(10), *weights(1, "cuda:1"), *weights(1, "cpu"), mg.zeros(0, device="cuda").requires_grad_()]
    parameters[-1].grad = parameters[-1].detach().clone()
    parameters[3].data_ptr()
    expected = [(p - p.grad).tolist() for p in parameters]
    assert calls_of(machine, mg.optim.SGD(parameters, lr=1).step, warm=0) == ["upload", *["kernel"] * 3]
    assert [p.tolist() for p in parameters] == expected


def test_a_column_sum_is_finished_by_one_more_kernel(machine):
    x, weight, bias = (mg.randn(shape, device="cuda", requires_grad=True) for shape in [(300, 64), (64,), (64,)])
    y, upstream = F.layer_norm(x, (64,), weight, bias), mg.randn_like(x)
    assert calls_of(machine, lambda: mg.autograd.grad(y, (x, weight, bias), upstream, True)) == ["kernel"] * 2
    assert calls_of(machine, lambda: upstream.sum(0)) == ["kernel"] * 2


@pytest.mark.parametrize("dtype", [mg.float32, mg.bfloat16], ids=str)
@pytest.mark.parametrize(("kind", "shape"), [(nn.BatchNorm2d, (8, 16, 28, 28)), (nn.BatchNorm1d, (256, 64))])
def test_batch_norm_with_its_backward(kind, shape, dtype, machine):
    layer, x = kind(shape[1], device="cuda"), mg.empty(shape, dtype=dtype, device="cuda", requires_grad=True)
    with machine.rehearsal():
        calls = calls_of(machine, lambda: mg.autograd.grad(layer(x), (x, *layer.parameters()), x.detach()))
    assert set(calls) == {"kernel"} and len(calls) <= 12


def test_a_mean_for_each_channel_occupies_the_gpu(machine):
    x = mg.empty(64, 3, 224, 224, device="cuda")
    with machine.rehearsal():
        assert set(calls_of(machine, lambda: x.mean((0, 2, 3)))) == {"kernel"}
    assert np.prod(machine.launches[0].grid) >= 64 * 3


def test_arange_is_made_on_the_gpu(gpu):
    for args in [(5,), (2, 17, 3), (3, 0, -1), (0.5, 2, 0.1), (2**60, 2**60 + 3), (0,)]:
        for dtype in (None, mg.float64, mg.int32)[: 2 if args[0] == 2**60 else 3]:
            gpu.machine and gpu.machine.forget()
            there, here = mg.arange(*args, dtype=dtype, device=gpu.name), mg.arange(*args, dtype=dtype)
            assert gpu.machine is None or set(gpu.machine.calls) <= {"kernel"}
            assert (there.dtype, there.tolist()) == (here.dtype, here.tolist())


def test_eye_is_made_on_the_gpu(gpu):
    gpu.machine and gpu.machine.forget()
    made = mg.eye(2, device=gpu.name), mg.eye(2, 3, dtype=mg.int8, device=gpu.name)
    assert gpu.machine is None or set(gpu.machine.calls) == {"kernel"}
    assert [(x.dtype, x.tolist()) for x in made] == [(mg.float32, [[1, 0], [0, 1]]), (mg.int8, [[1, 0, 0], [0, 1, 0]])]


@pytest.mark.parametrize("kind", ENCODERS + DECODERS, ids=lambda kind: kind.__name__)
def test_no_model_uploads_or_waits_in_its_forward_pass(kind, machine):
    model, (ids, mask) = built(kind, "cuda").train(), batch("cuda")
    with machine.rehearsal():
        assert not {"upload", "wait"} & set(calls_of(machine, lambda: model(ids, attention_mask=mask, labels=ids)))


@pytest.mark.parametrize("kind", DECODERS, ids=lambda kind: kind.__name__)
@pytest.mark.parametrize(("end", "waits"), [(None, 0), (-1, 2)], ids=["to the limit", "until an end token"])
def test_the_waits_for_each_greedy_token(kind, end, waits, machine):
    """To see whether all rows have ended, it reads the outcome of the GPU's checks and then one bool."""
    model, (ids, mask) = built(kind, "cuda").eval(), batch("cuda")
    model.config.eos_token_id = None
    tokens = model.stream(ids, attention_mask=mask, max_new_tokens=4, eos_token_id=end)
    assert calls_of(machine, lambda: next(tokens), warm=2).count("wait") == waits


# Autocast's casts


def layers(count, device):
    mg.manual_seed(1)
    return nn.Sequential(*(nn.Linear(8, 8) for _ in range(count))).to(device)


def test_weights_and_their_gradients_are_cast_together(machine):
    def kernels(count):
        model, x = layers(count, "cuda"), mg.ones(2, 8, device="cuda")

        def step():
            model.zero_grad()
            with mg.autocast():
                model(x).sum().backward()

        return calls_of(machine, step).count("kernel")

    assert kernels(7) - kernels(6) == 2  # a layer's own, which sum its bias's gradient


def edits(model, x):
    yield model(x)
    with mg.no_grad():
        model[1].weight.mul_(2)
        yield model(x)
        model[2].weight.neg_()
        yield model(x)
    yield model[0](x)
    model[1].weight.data = model[1].weight.data + 1
    model[2].bias.requires_grad_(not model[2].bias.requires_grad)
    model[3].weight.data.copy_(model[0].weight)
    yield model(model(x))
    with mg.no_grad():
        model(x)
        mg.from_dlpack(model[3].bias).add_(1)
        yield model(x)
    with mg.autocast(dtype=mg.float16):
        yield model(x)


def test_casts_made_ahead_follow_every_change(gpu):
    outcomes = []
    for device in ("cpu", gpu.name):
        model, x, seen = layers(4, device), mg.randn(2, 8, device=device), []
        for _ in range(3):
            with mg.autocast():
                for y in edits(model, x):
                    model.zero_grad()
                    y.requires_grad and y.float().square().sum().backward()
                    seen += [y, *(p.grad for p in model.parameters())]
        outcomes.append(seen)
    for want, got in zip(*outcomes, strict=True):
        assert (want is None) == (got is None)
        if want is not None:
            want, got = (x.float().numpy(force=True) for x in (want, got))
            np.testing.assert_allclose(got, want, atol=2**-7 * np.abs(want).max())


def test_one_weights_gradient_needs_no_other_layers_backward(gpu):
    model, x = layers(4, gpu.name), mg.ones(2, 8, device=gpu.name)
    for _ in range(2):
        with mg.autocast():
            hidden = model[:3](x)
            loss = model[3](hidden).sum()
        hidden.sum().backward()  # which frees those layers
        (grad,) = mg.autograd.grad(loss, model[3].weight)
        assert grad.tolist() == hidden.sum(0).float().expand(8, 8).tolist()


@pytest.mark.usefixtures("no_garbage")
def test_no_cast_outlives_its_block(gpu):
    model, x, used = layers(4, gpu.name), mg.ones(2, 8, device=gpu.name), []
    for _ in range(3):
        used.append(mg.cuda.memory_allocated())
        with mg.autocast(), mg.no_grad():
            model(x)
    assert len(set(used)) == 1
