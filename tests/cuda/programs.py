"""Workloads of many ops: integers, models, generation and compiled training. They run in float32 only."""

import itertools
import operator

import numpy as np

import minigrad as mg
from minigrad import models, nn
from minigrad.nn import functional as F
from minigrad.utils.data import DataLoader, TensorDataset
from tests.models.conftest import SMALL

INTEGERS = [mg.uint8, mg.int8, mg.int16, mg.int32, mg.int64]


def extremes(kind, device):
    """Every pair of the numbers at which integer arithmetic turns."""
    info = np.iinfo(kind)
    numbers = [n for n in (info.min, info.min + 1, -7, -2, -1, 0, 1, 2, 3, 63, 64, 100, info.max) if n >= info.min]
    return mg.tensor(np.array(list(itertools.product(numbers, numbers)), kind).T, device=device)


def arithmetic(kind):
    def workload(dtype, device):
        x, y = extremes(kind, device)
        divisor, power = mg.where(y == 0, 5, y), y.clamp(0, 70)
        binary = [getattr(operator, name)(x, y) for name in ("add", "sub", "mul", "and_", "or_", "xor", "lt", "eq")]
        divided = x // divisor, x % divisor, x.fmod(divisor), x.div(divisor, rounding_mode="trunc")
        unary = -x, ~x, x.abs(), x.sign(), x + 3, x.to(mg.int8), x.bool(), x.double()
        rows = x.reshape(-1, round(len(x) ** 0.5))
        reduced = rows.sum(), rows.sum(0), rows.amax(1), rows.amin(0), rows.argmax(1), rows.T.argmin(1), rows.any(1)
        return [*binary, *divided, x**power, x >> y, x.maximum(y), *unary, *reduced, rows.cumsum(1)]

    return workload


def long_rows_of_integers(dtype, device):
    n = (mg.arange(80000, device=device).reshape(2, -1) * 7919 + 2**53) % (2**53 + 30000)
    return [n.sum(1), n.amax(1), n.argmax(1), n.argmin(1), (n > 2**53).sum(), n.T.sum(0)]


def indexing(dtype, device):
    results = []
    rows, columns = mg.tensor([2, -4, 2, 1], mg.int8, device), mg.tensor([[0], [-1]], mg.int32, device)
    for kind in (mg.bool, mg.uint8, mg.int32, mg.int64, mg.bfloat16, mg.float64):
        x = (mg.arange(60, device=device).reshape(4, 3, 5) % 7).to(kind)
        picked, edited = x[rows, :, columns], x.permute(2, 1, 0).clone().permute(2, 1, 0)
        edited[:, 1:, rows[1:3]] = x[:, :2, :1]
        results += [picked, x.mT[:, rows], edited, x.index_put([rows], x, accumulate=True), mg.cat([*x, x[0, :0]])]
    return results


def built(kind, device):
    mg.manual_seed(0)
    model = kind(kind.config_class(vocab_size=50, **SMALL[kind.config_class.model_type]))
    for parameter in model.parameters():
        parameter.detach().add_(0.3 * mg.randn_like(parameter))
    return model.to(device)


def batch(device):
    ids = mg.tensor([[5, 9, 14, 30, 7], [0, 0, 0, 22, 8], [0, 4, 4, 17, 40]], device=device)
    return ids, (ids != 0).long()


def differentiated(kind):
    def workload(dtype, device):
        model, (ids, mask) = built(kind, device).train(), batch(device)
        output = model(ids, attention_mask=mask, labels=ids)
        output.loss.backward()
        return [output.logits.detach(), mg.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])]

    return workload


def generating(kind):
    def workload(dtype, device):
        model, (ids, mask) = built(kind, device).eval(), batch(device)
        sampling = {"do_sample": True, "top_k": 9, "top_p": 0.9, "temperature": 0.8}
        return [model.generate(ids, attention_mask=mask, max_new_tokens=5, **each) for each in ({}, sampling)]

    return workload


def images(dtype, device):
    mg.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        *(nn.Conv2d(4, 4, 3, groups=2), nn.GroupNorm(2, 4), nn.Dropout2d(0.2), nn.Upsample(scale_factor=2)),
        *(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(16, 1), nn.Sigmoid()),
    ).to(device)
    optimizer, scaler = mg.optim.SGD(model.parameters(), 0.1, 0.9), mg.amp.GradScaler()
    data = TensorDataset(mg.randn(9, 2, 8, 8, device=device), mg.rand(9, 1, device=device))
    for x, y in DataLoader(data, batch_size=3, shuffle=True):
        optimizer.zero_grad()
        scaler.scale(F.binary_cross_entropy(model(x), y)).backward()
        scaler.step(optimizer)
        scaler.update()
    return [mg.cat([x.flatten().float() for x in model.state_dict().values()])]


def translation(dtype, device):
    mg.manual_seed(0)
    model = nn.Transformer(8, 2, 1, 1, 16, batch_first=True).to(device)
    source, target = mg.randn(3, 5, 8, device=device), mg.randn(3, 4, 8, device=device)
    masks = {
        "tgt_mask": model.generate_square_subsequent_mask(4, device),
        "src_key_padding_mask": batch(device)[1] == 0,
    }
    (model(source, target, **masks) * target).sum().backward()
    weights = model.encoder.layers[0].self_attn(source, source, source)[1].detach()
    return [weights, mg.cat([p.grad.flatten() for p in model.parameters()])]


def transforms(dtype, device):
    mg.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(3, 8), nn.GELU(), nn.Linear(8, 2)).to(device), mg.randn(5, 3, device=device)

    def loss(parameters, x):
        return mg.func.functional_call(model, parameters, (x,)).square().sum()

    per_sample = mg.compile(mg.vmap(mg.func.grad(loss), in_dims=(None, 0)), fullgraph=True, disable=device == "cpu")
    for _ in range(4):
        grads = per_sample({name: p.detach() for name, p in model.named_parameters()}, x)
    others = mg.func.jacrev(model)(x[0]), mg.func.jacfwd(model)(x[0]), mg.func.hessian(lambda x: model(x).sum())(x[0])
    return [y.detach() for y in (*grads.values(), *others)]


def bert_step(model, optimizer, autocast):
    def step(ids, mask):
        optimizer.zero_grad()
        with mg.autocast(enabled=autocast):
            loss = model(ids, mask, labels=ids).loss
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.detach()

    return step


def training(mode):
    """The CPU runs it plainly. Adam would blow up the rounding errors of gradients that are really zero."""

    def workload(dtype, device):
        model, (ids, mask) = built(models.BertForMaskedLM, device).train(), batch(device)
        optimizer = mg.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)
        schedule = mg.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        step = mg.compile(bert_step(model, optimizer, False), fullgraph=True, mode=mode, disable=device == "cpu")
        losses = []
        for number in range(7):
            losses.append(step((ids + number) * mask, mask))
            schedule.step()
        return [mg.stack(losses), mg.cat([p.detach().flatten() for p in model.parameters()])]

    return workload


ENCODERS = models.BertForMaskedLM, models.RobertaForMaskedLM, models.DistilBertForMaskedLM
DECODERS = models.GPT2LMHeadModel, models.LlamaForCausalLM
PROGRAMS = {
    **{f"{kind} arithmetic": arithmetic(kind) for kind in INTEGERS},
    "long rows of integers": long_rows_of_integers,
    "indexing in every dtype": indexing,
    **{kind.__name__: differentiated(kind) for kind in ENCODERS + DECODERS},
    **{f"{kind.__name__}.generate": generating(kind) for kind in DECODERS},
    "images": images,
    "translation": translation,
    "function transforms": transforms,
    "compiled training": training("default"),
    "training as a graph": training("reduce-overhead"),
}
