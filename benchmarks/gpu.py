"""Time activations and the BERT-base MLP block on a GPU with CUDA events, beside eager PyTorch."""

import argparse
import importlib
import statistics
from functools import partial

import minigrad as mg
from minigrad import cuda

ELEMENTS = 1 << 27  # far more than a GPU's cache holds
BATCH, TOKENS, WIDTH = 32, 512, 768
WARMUPS, ROUNDS, CALLS = 3, 5, 10
BANDWIDTH_TARGET = 0.85
DTYPES = ["float32", "bfloat16"]
ACTIVATIONS = {
    "relu": lambda F, x: F.relu(x),
    "sigmoid": lambda F, x: F.sigmoid(x),
    "tanh": lambda F, x: F.tanh(x),
    "silu": lambda F, x: F.silu(x),
    "gelu": lambda F, x: F.gelu(x),
    "gelu tanh": lambda F, x: F.gelu(x, approximate="tanh"),
}


def milliseconds(cupy, function):
    """The median time of a call. PyTorch queues its work on the same default stream, so the events time it too."""
    for _ in range(WARMUPS):
        function()
    times = []
    for _ in range(ROUNDS):
        start, stop = cupy.cuda.Event(), cupy.cuda.Event()
        start.record()
        for _ in range(CALLS):
            function()
        stop.record()
        stop.synchronize()
        times.append(cupy.cuda.get_elapsed_time(start, stop) / CALLS)
    return statistics.median(times)


def copy_milliseconds(cupy, size):
    source, destination = cupy.zeros(size, "uint8"), cupy.empty(size, "uint8")
    return milliseconds(cupy, partial(cupy.copyto, destination, source))


def activation_milliseconds(cupy, library, dtype, device):
    """{(name, direction): time}. `library` is minigrad or torch, whose names are the same."""
    times = {}
    x = library.randn(ELEMENTS // 128, device=device).repeat(128).to(getattr(library, dtype)).requires_grad_()
    upstream = x.detach().clone()
    for name, activation in ACTIVATIONS.items():
        forward = partial(activation, library.nn.functional, x)
        times[name, "forward"] = milliseconds(cupy, forward)
        backward = partial(library.autograd.grad, forward(), x, upstream, retain_graph=True)
        times[name, "backward"] = milliseconds(cupy, backward)
    return times


def training_step(library, dtype, device):
    """Forward, backward and AdamW. "bfloat16" means autocast over float32 weights."""
    nn = library.nn
    if library is mg:
        model = block = nn.BertMLP(WIDTH).to(device)
    else:
        layers = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH), nn.Dropout(0.1))
        norm = nn.LayerNorm(WIDTH, eps=1e-12)
        model = nn.ModuleList([layers, norm]).to(device)

        def block(x):
            return norm(layers(x) + x)

    optimizer = library.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    x = library.randn(BATCH, TOKENS, WIDTH, device=device, requires_grad=True)
    upstream = library.randn(BATCH, TOKENS, WIDTH, device=device)

    def step():
        optimizer.zero_grad()
        x.grad = None
        with library.autocast(x.device.type, dtype=library.bfloat16, enabled=dtype == "bfloat16"):
            y = block(x)
        y.backward(upstream)
        optimizer.step()

    return step


def peak_bytes(cupy, library, step):
    """The most memory that live arrays take during a step, weights and inputs included."""
    if library is not mg:
        library.cuda.reset_peak_memory_stats()
        step()
        return library.cuda.max_memory_allocated()
    pool, used = cupy.get_default_memory_pool(), []

    def allocate(size):
        memory = pool.malloc(size)
        used.append(pool.used_bytes())
        return memory

    with cupy.cuda.using_allocator(allocate):
        step()
    return max(used)


def step_figures(cupy, library, dtype, device):
    step = training_step(library, dtype, device)
    return milliseconds(cupy, step), peak_bytes(cupy, library, step) / 2**20


def torch_with_cuda():
    try:
        torch = importlib.import_module("torch")
    except ImportError:
        return None
    return torch if torch.cuda.is_available() else None


def print_row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def print_head(*cells):
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))


def main(argv=()):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="cuda or cuda:N")
    name = parser.parse_args(argv).device
    try:
        cuda.synchronize(name)
    except (ImportError, RuntimeError, ValueError) as error:
        raise SystemExit(f"error: {error}") from None
    cupy, torch, index = importlib.import_module("cupy"), torch_with_cuda(), mg.device(name).index or 0
    card = cupy.cuda.runtime.getDeviceProperties(index)["name"].decode()
    rival = f"PyTorch {torch.__version__}" if torch else "no PyTorch with CUDA to compare with"
    print(f"{card}, CuPy {cupy.__version__}, {rival}; TF32 off")

    def on_both(measure, dtype):
        ours = measure(cupy, mg, dtype, name)
        cupy.get_default_memory_pool().free_all_blocks()
        if torch is None:
            return ours, None
        theirs = measure(cupy, torch, dtype, name)
        torch.cuda.empty_cache()
        return ours, theirs

    for dtype in DTYPES:
        size = ELEMENTS * getattr(mg, dtype).itemsize
        copy = copy_milliseconds(cupy, size)
        ours, theirs = on_both(activation_milliseconds, dtype)
        print(f"\n{ELEMENTS:,} elements of {dtype}; a copy moves {2 * size / copy / 1e6:,.0f} GB/s")
        print_head("Activation", "minigrad, ms", "PyTorch, ms", "Of copy bandwidth", f"Target {BANDWIDTH_TARGET:.0%}")
        for key, time in ours.items():
            share = copy / time * (1 if key[1] == "forward" else 3 / 2)  # backward reads two arrays
            other = f"{theirs[key]:.3f}" if theirs else "-"
            print_row(" ".join(key), f"{time:.3f}", other, f"{share:.0%}", verdict(share >= BANDWIDTH_TARGET))

    print_head(f"BERT-base MLP step, {BATCH} x {TOKENS} tokens", "minigrad", "PyTorch", "Target: no more")
    for dtype in DTYPES:
        ours, theirs = on_both(step_figures, dtype)
        for position, unit in enumerate(["ms", "MiB"]):
            other = [f"{theirs[position]:.2f}", verdict(ours[position] <= theirs[position])] if theirs else ["-", "-"]
            print_row(f"{dtype}, {unit}", f"{ours[position]:.2f}", *other)


def verdict(met):
    return "met" if met else "missed"


if __name__ == "__main__":
    main(None)
