"""Train a small BERT to fill in the masked characters of a text. Under mpiexec, the ranks share each batch."""

import argparse
import importlib.util
import math
import sys
import zlib
from collections import Counter
from importlib.metadata import version
from pathlib import Path

from character_bert import save_as_bert
from resuming import Checkpoint, claim_folder, deferred_interrupts
from text_files import python_reference, read_text
from tqdm import trange

import minigrad as mg
from minigrad import distributed, nn
from minigrad.nn import functional as F

LAYERS, WIDTH, HEADS = 2, 128, 4
BATCH, LENGTH, MASKED = 32, 32, 0.15
IGNORED = -100  # the label of a position that is not masked


class MaskedLanguageModel(nn.Module):
    """A BERT encoder over characters. The id after the alphabet's last is the mask."""

    def __init__(self, alphabet_size, length=LENGTH):
        super().__init__()
        self.characters = nn.Embedding(alphabet_size + 1, WIDTH)
        angles = mg.outer(mg.arange(length), 30 ** -mg.linspace(0, 1, WIDTH // 2))
        self.positions = nn.Parameter(math.sqrt(2) * mg.cat([angles.sin(), angles.cos()], dim=1))
        self.norm = nn.LayerNorm(WIDTH)
        self.layers = nn.Sequential(*(nn.BertLayer(WIDTH, HEADS, dropout=0.0) for _ in range(LAYERS)))
        self.head = nn.Linear(WIDTH, alphabet_size)
        # With keys equal to queries and sinusoids for positions, each character starts out attending to its
        # neighbours. From BERT's usual start it takes thousands of steps to find them.
        for layer in self.layers:
            layer.attention.self.key.load_state_dict(layer.attention.self.query.state_dict())

    def forward(self, ids):
        return self.head(self.layers(self.norm(self.characters(ids) + self.positions[: ids.shape[1]])))


def masked_batch(ids, count, length, mask_id, generator=None):
    """Random windows of the text with some characters masked, and the labels for those."""
    starts = mg.randint(len(ids) - length + 1, (count, 1), generator=generator)
    windows = ids[starts + mg.arange(length)]
    masked = mg.rand(count, length, generator=generator) < MASKED
    return windows.masked_fill(masked, mask_id), windows.masked_fill(~masked, IGNORED)


def summed_loss(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), ignore_index=IGNORED, reduction="sum")


def train(model, ids, mask_id, args):
    """Run the training loop, and return the loss of each step."""
    optimizer = mg.optim.AdamW(model.parameters(), lr=2e-3, betas=(0.9, 0.98))
    schedule = mg.optim.lr_scheduler.WarmupDecayLR(optimizer, args.steps // 15, args.steps)
    settings = {"--steps": args.steps, "--seed": args.seed, "text checksum": zlib.crc32(ids.numpy())}
    settings["--length"] = args.length
    checkpoint = Checkpoint(args.checkpoint, settings, model=model, optimizer=optimizer, schedule=schedule)
    losses, start = mg.zeros(args.steps, device=args.device), 0
    if args.resume:
        earlier = checkpoint.restore(unstated={"--length": LENGTH})
        start = len(earlier)
        losses[:start] = earlier
    distributed.broadcast_parameters(model)
    checkpoint.save(losses[:start])  # a file that cannot be written is found out now

    rank, ranks = distributed.get_rank(), distributed.get_world_size()

    @mg.compile(disable=args.no_compile)
    def training_step(inputs, labels):
        # Every rank draws the same batch and takes its own rows, so that their number does not change the result.
        loss = summed_loss(model(inputs[rank::ranks]), labels[rank::ranks]) * ranks / (labels != IGNORED).sum()
        optimizer.zero_grad()
        loss.backward()
        distributed.average_gradients(model.parameters())
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.detach()

    # Some launchers stop passing output on at the first character that is not ASCII.
    progress = trange(start, args.steps, initial=start, total=args.steps, disable=rank > 0, ascii=ranks > 1 or None)
    with progress, deferred_interrupts() as interrupted:
        for step in progress:
            inputs, labels = masked_batch(ids, BATCH, args.length, mask_id)
            losses[step] = loss = training_step(inputs.to(args.device), labels.to(args.device))
            schedule.step()
            if step % 25 == 0:
                progress.set_postfix(loss=f"{loss:.2f}")
            done, stop = step + 1, interrupted()
            if stop or done % args.save_every == 0 or done == args.steps:
                checkpoint.save(losses[:done])
            if stop:
                advice = "go on with --resume" if args.checkpoint else "without --checkpoint, nothing is saved"
                raise KeyboardInterrupt(f" after step {done}; {advice}")
    return losses.tolist()


@mg.no_grad()
def evaluate(model, train_ids, held_out_ids, alphabet, args):
    """Show some filled-in windows, and return the held-out loss, accuracy and baseline."""
    model.eval()
    inputs, labels = masked_batch(held_out_ids, 1024, args.length, len(alphabet), mg.Generator().manual_seed(0))
    logits = mg.cat([model(batch.to(args.device)).cpu() for batch in inputs.split(BATCH)])
    masked, guesses = labels != IGNORED, logits.argmax(-1)

    symbols = [character if character.isprintable() else " " for character in alphabet] + ["_"]
    versions = {
        "masked": inputs,
        "filled": mg.where(masked, guesses, inputs),
        "actual": mg.where(masked, labels, inputs),
    }
    for index in range(4):
        for name, ids in versions.items():
            print(name, "".join(symbols[number] for number in ids[index].tolist()), sep="  ")
        print()

    counts = Counter(train_ids.tolist())
    frequencies = mg.tensor([counts[number] + 1 for number in range(len(alphabet))]) / (len(train_ids) + len(alphabet))
    baseline = -frequencies[labels[masked]].log().mean()
    return summed_loss(logits, labels) / masked.sum(), (guesses == labels).sum() / masked.sum(), baseline


def plot(losses, baseline, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(losses, linewidth=0.7, label="the model")
    axes.axhline(baseline, color="gray", linestyle="--", label="guessing by the characters' frequencies")
    axes.legend()
    axes.set(xlabel="step", ylabel="training loss on masked characters")
    figure.savefig(path, format="png", dpi=120)


def parse_arguments(argv):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", metavar="FILE", help="the text to learn (default: the Python language reference)")
    parser.add_argument("--encoding", help="that of the --text file, such as cp1251 (default: UTF-8, -16 or -32)")
    parser.add_argument("--save", metavar="FOLDER", type=Path, help="write the model here, for fill_mask.py --model")
    parser.add_argument("--plot", metavar="PNG", type=Path, help="draw the loss curve into this file")
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N")
    parser.add_argument("--seed", type=int, default=0, help="for the initial weights and the batches (default: 0)")
    parser.add_argument("--steps", type=int, default=1500, help="how many batches to train on (default: 1500)")
    parser.add_argument("--length", type=int, default=LENGTH, help="the most characters it takes (default: 32)")
    parser.add_argument("--checkpoint", metavar="FILE", type=Path, help="save here regularly, and on Ctrl-C")
    parser.add_argument("--save-every", metavar="STEPS", type=int, default=100, help="how regularly (default: 100)")
    parser.add_argument("--resume", action="store_true", help="go on from the --checkpoint file")
    parser.add_argument("--no-compile", action="store_true", help="run each step op by op, without mg.compile")
    args = parser.parse_args(argv)
    for name, least in (("steps", 1), ("save_every", 1), ("length", 8)):
        if getattr(args, name) < least:
            raise ValueError(f"--{name.replace('_', '-')} must be at least {least}")
    if args.resume and not args.checkpoint:
        raise ValueError("--resume needs --checkpoint FILE")
    if args.checkpoint and args.checkpoint.is_file() and not args.resume:
        raise ValueError(f"{args.checkpoint} exists: add --resume to go on from it, or name another file")
    # Found out now, and not after the training.
    if args.plot and importlib.util.find_spec("matplotlib") is None:
        raise ValueError('--plot needs matplotlib: run pip install ".[plot]" in the minigrad checkout')
    if args.plot and (args.plot.is_dir() or not args.plot.parent.is_dir()):
        raise ValueError(f"--plot {args.plot} must name a file in a folder that exists")
    if args.save:
        if importlib.util.find_spec("tokenizers") is None or not version("tokenizers").startswith("0."):
            raise ValueError('--save needs tokenizers 0.x: run pip install ".[pretrained]" in the minigrad checkout')
        claim_folder(args.save)
    return args


def main(argv=None):
    try:
        args = parse_arguments(argv)
        distributed.init_process_group()
        if args.device == "cuda" and distributed.get_world_size() > 1:
            mg.cuda.set_device(distributed.get_local_rank())
        text = python_reference() if args.text is None else read_text(args.text, args.encoding)
        source, shortest = args.text or "the Python language reference", 20 * args.length  # two held-out windows
        if len(text) < shortest:
            raise ValueError(f"{source} is too short: {len(text)} characters, and training needs {shortest}")
        alphabet = {character: number for number, character in enumerate(sorted(set(text)))}
        mg.manual_seed(args.seed)
        model = MaskedLanguageModel(len(alphabet), args.length).to(args.device)
        if distributed.get_rank() == 0:
            size = sum(parameter.numel() for parameter in model.parameters())
            print(f"model: a BERT with {LAYERS} layers of width {WIDTH} and {size:,} parameters")
            print(f"text:  {source}, {len(text):,} characters of {len(alphabet)} kinds, of which a tenth is held out")
            print(f"task:  fill in the masked {MASKED:.0%} of {args.length} characters", flush=True)
        ids = mg.tensor([alphabet[character] for character in text])
        train_ids, held_out_ids = ids[: -len(ids) // 10], ids[-len(ids) // 10 :]
        losses = train(model, train_ids, len(alphabet), args)
        if args.save and distributed.get_rank() == 0:
            save_as_bert(model, alphabet, args.save)
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        raise SystemExit(f"error: {error}") from None
    except KeyboardInterrupt as interrupt:
        if distributed.get_rank() == 0:
            print(f"interrupted{interrupt}", file=sys.stderr)
        raise SystemExit(130) from None

    if distributed.get_rank() > 0:
        return
    loss, accuracy, baseline = evaluate(model, train_ids, held_out_ids, alphabet, args)
    print(f"held-out loss {loss:.2f}  accuracy {accuracy:.2f}  unigram baseline {baseline:.2f}")
    if args.plot:
        plot(losses, baseline.item(), args.plot)
    if args.save:
        print(f'saved; try it with: fill_mask.py --model "{args.save}" "the func[MASK]ion returns"')


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="replace")  # a terminal may lack some of the text's characters
    main()
