"""Teach a pretrained language model the style of a text with LoRA: its weights stay, and small matrices learn."""

import argparse
import math
import sys
from pathlib import Path

from generate import load, write
from resuming import claim_folder
from text_files import python_reference, read_text
from tqdm import trange

import minigrad as mg
from minigrad import nn
from minigrad.models import save_tokenizer

HELD_OUT_WINDOWS = 32


class LoRA(nn.Module):
    """A frozen linear layer, plus a change of low rank that starts at zero (Hu et al., arXiv:2106.09685)."""

    def __init__(self, frozen, rank):
        super().__init__()
        self.frozen = frozen
        self.down = nn.Parameter(mg.randn(frozen.in_features, rank) / math.sqrt(frozen.in_features))
        self.up = nn.Parameter(mg.zeros(rank, frozen.out_features))

    def forward(self, x):
        return self.frozen(x) + x @ self.down @ self.up


def check_gradient():
    layer = LoRA(nn.Linear(6, 5).requires_grad_(False), rank=2)
    nn.init.normal_(layer.up)  # at zero it would hide any fault in the gradient of `down`
    mg.autograd.gradcheck(layer, mg.randn(3, 6, requires_grad=True))
    print("the LoRA layer's gradients agree with finite differences")


def replace(model, wanted, change):
    """Put `change(layer)` in the place of each wanted layer below the head."""
    for parent in list(model.base_model.modules()):
        for name, layer in list(parent.named_children()):
            if wanted(layer):
                setattr(parent, name, change(layer))


@mg.no_grad()
def merged(layer):
    """The frozen layer with the change added in. GPT-2's layers keep their weights the other way round."""
    change = layer.down @ layer.up
    layer.frozen.weight.add_(change.T if isinstance(layer.frozen, nn.Linear) else change)
    return layer.frozen


def train(model, ids, args):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    print(f"training {sum(p.numel() for p in trained):,} of {sum(p.numel() for p in model.parameters()):,} parameters")
    optimizer = mg.optim.AdamW(trained, lr=args.lr)
    schedule = mg.optim.lr_scheduler.WarmupDecayLR(optimizer, args.steps // 10, args.steps)

    @mg.compile(disable=args.no_compile)
    def training_step(windows):
        loss = model(windows, labels=windows).loss
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        return loss.detach()

    with trange(args.steps) as progress:
        for _ in progress:
            starts = mg.randint(len(ids) - args.length + 1, (args.batch_size, 1))
            loss = training_step(ids[starts + mg.arange(args.length)].to(args.device))
            schedule.step()
            progress.set_postfix(loss=f"{loss:.2f}")


@mg.no_grad()
def report(when, model, tokenizer, held_out, prompt, args):
    """Print the loss on windows spread evenly over the held-out text, and a sample."""
    windows = held_out[: len(held_out) // args.length * args.length].view(-1, args.length)
    windows = windows[:: math.ceil(len(windows) / HELD_OUT_WINDOWS)].to(args.device)
    loss = sum(model(batch, labels=batch).loss * len(batch) for batch in windows.split(args.batch_size)) / len(windows)
    print(f"\n--- {when}: held-out loss {loss:.2f}")
    mg.manual_seed(args.seed)
    room = model.config.max_position_embeddings - len(tokenizer.encode(prompt))
    write(model, tokenizer, prompt, max_new_tokens=min(60, room), do_sample=True, temperature=0.8)
    print(flush=True)


def parse_arguments(argv):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("text", metavar="FILE", nargs="?", help="the text; without one, the Python language reference")
    parser.add_argument("--encoding", help="that of the file, such as cp1251; without one, UTF-8, -16 or -32")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a Hugging Face name, or a folder")
    parser.add_argument("--save", metavar="FOLDER", type=Path, help="write the model here, for generate.py --model")
    parser.add_argument("--prompt", help="how the samples begin; without one, as the text does")
    parser.add_argument("--rank", type=int, default=8, help="of each layer's change")
    parser.add_argument("--steps", type=int, default=60, help="how many batches to train on")
    parser.add_argument("--batch-size", type=int, default=4, help="windows in a batch")
    parser.add_argument("--length", metavar="TOKENS", type=int, default=128, help="of a window")
    parser.add_argument("--lr", type=float, default=2e-3, help="the highest learning rate")
    parser.add_argument("--seed", type=int, default=0, help="for the initial weights, the batches and the samples")
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N")
    parser.add_argument("--no-compile", action="store_true", help="run each step op by op, without mg.compile")
    args = parser.parse_args(argv)
    for name, least in (("rank", 1), ("steps", 1), ("batch_size", 1), ("length", 2)):
        if getattr(args, name) < least:
            raise ValueError(f"--{name.replace('_', '-')} must be at least {least}")
    if args.save:
        claim_folder(args.save)
    return args


def main(argv=None):
    try:
        args = parse_arguments(argv)
        text = python_reference() if args.text is None else read_text(args.text, args.encoding)
        model, tokenizer = load(args.model, args.device)  # it stays in eval mode: so short a run needs no dropout
        ids = mg.tensor(tokenizer.encode(text).ids)
        cut = len(ids) - max(len(ids) // 10, args.length)
        if cut < args.length:
            raise ValueError(f"the text is too short: {len(ids)} tokens, and this --length needs {2 * args.length}")
        print(f"{args.model} learns from {cut:,} tokens; {len(ids) - cut:,} are held out")
        prompt = args.prompt or tokenizer.decode(ids[:4].tolist()).rstrip("\ufffd")

        mg.manual_seed(args.seed)
        check_gradient()
        report("before", model, tokenizer, ids[cut:], prompt, args)
        model.requires_grad_(False)
        replace(model, lambda layer: hasattr(layer, "in_features"), lambda layer: LoRA(layer, args.rank))
        train(model.to(args.device), ids[:cut], args)
        replace(model, lambda layer: isinstance(layer, LoRA), merged)
        if args.save:
            model.save_pretrained(args.save)
            save_tokenizer(tokenizer, args.save)
        report("after", model, tokenizer, ids[cut:], prompt, args)
    except (ImportError, OSError, RuntimeError, UserWarning, ValueError) as error:
        raise SystemExit(f"error: {error}") from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="replace")  # a terminal may lack some of the text's characters
    main()
