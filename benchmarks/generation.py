"""Time a generated token beside transformers, in alternating processes, and measure the memory that loading takes."""

import argparse
import json
import subprocess
import sys
import time
from contextlib import ExitStack

MODELS = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"]
ENGINES = [("minigrad", "float32"), ("minigrad", "bfloat16"), ("transformers", "float32"), ("transformers", "bfloat16")]
PROMPT, NEW, BATCHES = 16, 32, (1, 2)
WARM_UP = 1500  # tokens, after which minigrad replays all the layers as one step


def resident(field):
    """In bytes; Linux only."""
    with open("/proc/self/status") as status:
        return next(1024 * int(line.split()[1]) for line in status if line.startswith(field))


def timed(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def work(name, engine, dtype):
    """Load a model, then answer each batch size on the input with the seconds for all the tokens and for the first."""
    if engine == "minigrad":
        import huggingface_hub.file_download  # noqa: F401  (its memory is not the loader's)

        import minigrad as library
        from minigrad.models import AutoModelForCausalLM
    else:
        import torch as library
        from transformers import AutoModelForCausalLM
    (library.ones(4) * 2).to(library.bfloat16)  # nor is the compiler's
    before = resident("VmRSS")
    model = AutoModelForCausalLM.from_pretrained(name, dtype=getattr(library, dtype))
    size = sum(parameter.numel() for parameter in model.parameters()) * (4 if dtype == "float32" else 2)
    print(json.dumps({"size": size, "peak": resident("VmHWM") - before}), flush=True)
    for line in sys.stdin:
        ids = library.arange(1000, 1000 + int(line) * PROMPT).view(-1, PROMPT)
        settings = {"attention_mask": library.ones_like(ids), "pad_token_id": 0, "eos_token_id": 3}  # never written

        def generate(count, ids=ids, settings=settings):
            assert model.generate(ids, max_new_tokens=count, **settings).shape[1] == PROMPT + count

        print(json.dumps([timed(lambda: generate(1 + NEW)), timed(lambda: generate(1))]), flush=True)


def bandwidth():
    """Bytes a second that the fastest of NumPy's and our own ways to read 512 MiB once attains."""
    import minigrad as mg

    matrix, vector = mg.ones(1 << 17, 1024), mg.ones(1024)
    ways = [lambda: matrix.numpy() @ vector.numpy(), lambda: matrix @ vector, lambda: matrix.amax(-1)]
    return 4 * matrix.numel() / min(timed(way) for way in ways for _ in range(8))


def measure(name, rounds):
    with ExitStack() as stack:
        workers, loads = {}, {}
        for engine in ENGINES:
            command = [sys.executable, __file__, name, "--worker", *engine]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            workers[engine] = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
            loads[engine] = json.loads(workers[engine].stdout.readline())

        def ask(engine, batch):
            time.sleep(0.05)  # lets the other engine's threads stop spinning
            print(batch, file=workers[engine].stdin, flush=True)
            return json.loads(workers[engine].stdout.readline())

        def token_times(engines, batch):
            answers = [{engine: ask(engine, batch) for engine in engines} for _ in range(1 + rounds)]
            best = {engine: [*map(min, zip(*(each[engine] for each in answers)))] for engine in engines}
            return {engine: (whole - first) / NEW for engine, (whole, first) in best.items()}

        early = {batch: token_times(ENGINES[:2], batch) for batch in BATCHES}
        for engine in ENGINES[:2]:
            for _ in range(WARM_UP // (NEW * len(BATCHES)) - rounds):
                for batch in BATCHES:
                    ask(engine, batch)
        print(f"\n{name}\n{'':22}  batch  ms a token  of transformers' float32  of the bandwidth  ms before warm-up")
        for batch in BATCHES:
            limit, times = bandwidth(), token_times(ENGINES, batch)
            for engine, seconds in times.items():
                ratio, share = seconds / times["transformers", "float32"], loads[engine]["size"] / seconds / limit
                row = f"{' '.join(engine):22}  {batch:5}  {1000 * seconds:10.1f}  {ratio:24.2f}  {share:16.0%}"
                print(row + (f"  {1000 * early[batch][engine]:17.1f}" if engine in early[batch] else ""))
            print(f"memory is read at {limit / 1e9:.0f} GB/s")
        for engine in ENGINES[:2]:
            size, peak = loads[engine]["size"] / 1e6, loads[engine]["peak"] / 1e6
            print(f"loading {size:.0f} MB of {engine[1]} weights peaks at {peak:.0f} MB, {peak / size:.2f} times that")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help="Hugging Face names, or folders")
    parser.add_argument("--rounds", type=int, default=5, help="the times are the best of this many")
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        return work(args.models[0], *args.worker)
    print(f"{NEW} greedy tokens follow a prompt of {PROMPT}, after a warm-up of {WARM_UP} tokens")
    for name in args.models:
        measure(name, args.rounds)


if __name__ == "__main__":
    main()
