"""Teach BERT's MLP block to predict the next character of the Python language reference."""

import argparse

from text_files import python_reference
from tqdm import trange

import minigrad as mg
from minigrad import nn
from minigrad.nn import functional as F

CONTEXT, WIDTH, BATCH = 8, 128, 256
ACTIVATIONS = ["gelu", "gelu_tanh", "relu", "sigmoid", "tanh", "silu", "mish", "elu", "leaky_relu", "hardswish"]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--activation", choices=ACTIVATIONS, default="gelu", help="the functor inside the block")
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--no-compile", action="store_true", help="run each step op by op, without mg.compile")
    args = parser.parse_args(argv)
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    mg.manual_seed(args.seed)

    text = python_reference()
    alphabet = {character: number for number, character in enumerate(sorted(set(text)))}
    try:
        ids = mg.tensor([alphabet[character] for character in text], device=args.device)
    except (ImportError, RuntimeError, ValueError) as error:
        raise SystemExit(f"error: {error}") from None
    train, held_out = ids[: -len(ids) // 10], ids[-len(ids) // 10 :]

    def sample(part, count):
        starts = mg.randint(len(part) - CONTEXT, (count, 1), device=args.device)
        windows = part[starts + mg.arange(CONTEXT + 1, device=args.device)]
        return windows[:, :-1], windows[:, -1]

    model = nn.Sequential(
        nn.Embedding(len(alphabet), WIDTH // CONTEXT),
        nn.Flatten(),
        nn.BertMLP(WIDTH, activation=args.activation),
        nn.Linear(WIDTH, len(alphabet)),
    ).to(args.device)
    optimizer = mg.optim.AdamW(model.parameters(), lr=1e-2)
    schedule = mg.optim.lr_scheduler.WarmupDecayLR(optimizer, args.steps // 20, args.steps)

    @mg.compile(disable=args.no_compile)
    def learn(context, following):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(context), following)
        loss.backward()
        optimizer.step()
        return loss

    progress = trange(args.steps)
    for step in progress:
        loss = learn(*sample(train, BATCH))
        schedule.step()
        if step % 50 == 0:
            progress.set_postfix(loss=f"{loss:.2f}")

    model.eval()
    with mg.no_grad():
        context, following = sample(held_out, 8192)
        logits = model(context)
    accuracy = (logits.argmax(-1) == following).float().mean()
    print(f"{args.activation}: held-out loss {F.cross_entropy(logits, following):.2f}  accuracy {accuracy:.2f}")


if __name__ == "__main__":
    main()
