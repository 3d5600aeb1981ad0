"""Fine-tune a pretrained encoder on labelled sentences, or predict with one that was saved."""

import argparse
import math
import random
import sys
import warnings
from collections import Counter
from pathlib import Path

from labelled_files import DELIMITERS, read_examples
from resuming import claim_folder
from text_files import note
from tqdm import tqdm

import minigrad as mg
from minigrad import nn
from minigrad.models import AutoModelForSequenceClassification, load_tokenizer, save_tokenizer

FEWEST_STEPS = 60  # a small file gets more epochs, as a new head learns little from a handful of steps


def split(examples, share, shuffler):
    """Hold out `share` of each label's sentences, but keep at least one of each for training."""
    train, held_out = [], []
    for label in sorted({label for _, label in examples}):
        group = [example for example in examples if example[1] == label]
        shuffler.shuffle(group)
        count = min(math.ceil(share * len(group)), len(group) - 1)
        held_out += group[:count]
        train += group[count:]
    return train, held_out


def encode(tokenizer, texts, device):
    encoded = tokenizer.encode_batch(list(texts))
    # Each length needs a compiled step of its own, so there are to be few.
    length = len(encoded[0]) + -len(encoded[0]) % (4 if len(encoded[0]) <= 32 else 16)
    for text in encoded:
        text.pad(min(length, tokenizer.truncation["max_length"]), pad_id=tokenizer.padding["pad_id"])
    return {
        "input_ids": mg.tensor([text.ids for text in encoded], device=device),
        "attention_mask": mg.tensor([text.attention_mask for text in encoded], device=device),
    }


def shuffled_batches(examples, size, shuffler):
    """One epoch. A batch holds sentences of like length, so that little of the work goes into padding."""
    examples, batches = shuffler.sample(examples, len(examples)), []
    for start in range(0, len(examples), 8 * size):
        pool = sorted(examples[start : start + 8 * size], key=lambda example: len(example[0]))
        batches += [pool[index : index + size] for index in range(0, len(pool), size)]
    return shuffler.sample(batches, len(batches))


def train(model, tokenizer, examples, shuffler, args):
    steps_per_epoch = math.ceil(len(examples) / args.batch_size)
    epochs = args.epochs or math.ceil(FEWEST_STEPS / steps_per_epoch)
    batches = [batch for _ in range(epochs) for batch in shuffled_batches(examples, args.batch_size, shuffler)]
    optimizer = mg.optim.AdamW(model.parameters(), lr=args.lr)
    schedule = mg.optim.lr_scheduler.WarmupDecayLR(optimizer, len(batches) // 10, len(batches))
    model.train()

    @mg.compile(disable=args.no_compile)
    def learn(inputs, labels):
        optimizer.zero_grad()
        loss = model(**inputs, labels=labels).loss
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss

    progress = tqdm(batches)
    for batch in progress:
        texts, names = zip(*batch)
        labels = mg.tensor([model.config.label2id[name] for name in names], device=args.device)
        loss = learn(encode(tokenizer, texts, args.device), labels)
        if not math.isfinite(loss.item()):
            raise ValueError(f"the loss became {loss.item()}; try a smaller --lr")
        schedule.step()
        progress.set_postfix(loss=f"{loss:.2f}", refresh=False)


@mg.no_grad()
def predict(model, tokenizer, texts, args):
    """The likeliest label of each text, with its probability."""
    model.eval()
    for start in range(0, len(texts), args.batch_size):
        logits = model(**encode(tokenizer, texts[start : start + args.batch_size], args.device)).logits
        best = logits.softmax(-1).max(-1)
        yield from zip(map(model.config.id2label.get, best.indices.tolist()), best.values.tolist())


def note_long_texts(tokenizer, texts):
    if count := sum(bool(tokenizer.encode(text).overflowing) for text in texts):
        note(f"{count} sentences are cut at {tokenizer.truncation['max_length']} tokens; see --max-length")


def finetune(args):
    layout = ("encoding", "delimiter", "quotes", "header", "text_column", "label_column")
    examples = read_examples(args.files, **{name: getattr(args, name) for name in layout})
    counts = Counter(label for _, label in examples)
    if len(counts) < 2:
        raise ValueError(f"training needs two or more labels with several sentences each, but found {list(counts)}")
    names, shuffler = sorted(counts), random.Random(args.seed)
    training, held_out = split(examples, args.held_out, shuffler)
    print("labels:", ", ".join(f"{name} ({counts[name]})" for name in names))
    print(f"{len(examples)} sentences: {len(training)} for training, {len(held_out)} held out")

    mg.manual_seed(args.seed)
    tokenizer = load_tokenizer(args.model, max_length=args.max_length)
    note_long_texts(tokenizer, [text for text, _ in examples])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*random until trained")  # the head is about to be
        model = AutoModelForSequenceClassification.from_pretrained(
            args.model,
            id2label=dict(enumerate(names)),
            problem_type="single_label_classification",
            ignore_mismatched_sizes=True,
        ).to(args.device)
    if args.save:
        claim_folder(args.save)

    train(model, tokenizer, training, shuffler, args)
    if held_out:
        texts, labels = zip(*held_out)
        right = sum(guess == label for (guess, _), label in zip(predict(model, tokenizer, texts, args), labels))
        print(f"held-out accuracy {right / len(labels):.2f}")
    if args.save:
        model.save_pretrained(args.save)
        save_tokenizer(tokenizer, args.save)
    return model, tokenizer


def load_trained(args):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*random until trained")
        try:
            model = AutoModelForSequenceClassification.from_pretrained(args.model).to(args.device)
        except UserWarning:
            raise ValueError(f"{args.model} is no trained classifier; give --model a folder from --save") from None
    if model.config.num_labels < 2 or model.config.problem_type not in (None, "single_label_classification"):
        raise ValueError(f"{args.model} gives scores; it does not choose one label from several")
    if sorted(model.config.id2label) != list(range(model.config.num_labels)):
        raise ValueError(f"{args.model} does not name each class: its config's id2label must count from 0")
    return model, load_tokenizer(args.model, max_length=args.max_length)


def parse_arguments(argv):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", metavar="FILE", nargs="*", help="TSV or CSV, with a sentence and its label in a row")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a Hub name, or a folder")
    parser.add_argument("--save", metavar="FOLDER", type=Path, help="keep the fine-tuned model in this new folder")
    parser.add_argument("--predict", metavar="TEXT", nargs="+", default=[], help="sentences to label")
    parser.add_argument("--held-out", metavar="SHARE", type=float, default=0.2, help="default: 0.2")
    parser.add_argument("--epochs", type=int, help=f"default: 1, or enough for {FEWEST_STEPS} steps")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--max-length", metavar="TOKENS", type=int, default=128)
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-compile", action="store_true", help="run each step op by op, without mg.compile")
    layout = parser.add_argument_group("the files' layout, where it cannot be worked out")
    layout.add_argument("--encoding", help="such as cp1252, cp1251 or gbk; default: UTF-8, -16 or -32")
    layout.add_argument("--delimiter", choices=DELIMITERS, help="default: the one that most lines have")
    layout.add_argument("--quotes", action=argparse.BooleanOptionalAction, help="as in CSV; default: except with tabs")
    layout.add_argument("--header", action=argparse.BooleanOptionalAction, help="whether a row names the columns")
    layout.add_argument("--text-column", metavar="COLUMN", help="a name, or a number from 1")
    layout.add_argument("--label-column", metavar="COLUMN", help="a name, or a number from 1")
    args = parser.parse_args(argv)
    if not args.files and (args.save or not args.predict):
        raise ValueError("give files to train on, or --model FOLDER --predict TEXT; see --help")
    if not 0 <= args.held_out < 1:
        raise ValueError("--held-out must be at least 0 and below 1")
    if args.batch_size < 1 or not args.lr > 0 or (args.epochs is not None and args.epochs < 1):
        raise ValueError("--batch-size, --lr and --epochs must be positive")
    if args.save and args.save.exists() and (not args.save.is_dir() or any(args.save.iterdir())):
        raise ValueError(f"--save {args.save} would overwrite what is there; name a new or empty folder")
    return args


def main(argv=None):
    try:
        args = parse_arguments(argv)
        model, tokenizer = finetune(args) if args.files else load_trained(args)
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        raise SystemExit(f"error: {error}") from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    note_long_texts(tokenizer, args.predict)
    for text, (label, probability) in zip(args.predict, predict(model, tokenizer, args.predict, args)):
        print(label, f"{probability:.2f}", text, sep="\t")


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="replace")  # a terminal may lack some of the labels' characters
    main()
