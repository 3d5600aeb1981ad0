"""Write a gated recurrence and a windowed attention, check both, and train them in the place of BERT's attention."""

import argparse
import sys

import train_transformer
from text_files import python_reference, read_text
from train_transformer import HEADS, LENGTH, WIDTH, MaskedLanguageModel

import minigrad as mg
from minigrad import nn
from minigrad.nn.attention.flex_attention import create_block_mask, flex_attention


class GatedRecurrence(nn.Module):
    """Each channel keeps a running average of its inputs, at a rate that the input chooses, in both directions."""

    def __init__(self, width):
        super().__init__()
        self.project, self.out = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    @staticmethod
    def step(state, inputs):
        gate, value = inputs
        new = state + gate.sigmoid() * (value - state)
        return new, state  # the output holds only what the other positions contribute

    def forward(self, x):
        inputs, start = self.project(x).chunk(2, -1), mg.zeros_like(x[:, 0])
        _, earlier = mg.scan(self.step, start, inputs, dim=1)
        _, later = mg.scan(self.step, start, inputs, dim=1, reverse=True)
        return self.out(mg.cat([earlier, later], -1))


class WindowedAttention(nn.Module):
    """Each token sees its neighbours within `radius`, and each head learns how much it prefers the nearest."""

    def __init__(self, width, heads, length, radius, device=None):
        super().__init__()
        self.project, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.slopes = nn.Parameter(mg.linspace(0.1, 1, heads))
        self.window = create_block_mask(lambda b, h, i, j: (i - j).abs() <= radius, None, None, length, length, device)

    def score(self, score, b, h, i, j):
        return score - self.slopes[h] * (i - j).abs()

    def forward(self, x):
        q, k, v = self.project(x).unflatten(-1, (3, len(self.slopes), -1)).permute(2, 0, 3, 1, 4)
        return self.out(flex_attention(q, k, v, self.score, self.window).transpose(1, 2).flatten(2))


class Residual(nn.Module):
    """Takes the place of `BertAttention`."""

    def __init__(self, mixer):
        super().__init__()
        self.mixer, self.norm = mixer, nn.LayerNorm(WIDTH)

    def forward(self, x, attention_mask=None):
        return self.norm(x + self.mixer(x))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", metavar="FILE", help="the text to learn (default: the Python language reference)")
    parser.add_argument("--encoding", help="that of the --text file, such as cp1251 (default: UTF-8, -16 or -32)")
    parser.add_argument("--steps", type=int, default=1500, help="how many batches to train on (default: 1500)")
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N")
    given = parser.parse_args(argv)
    mg.manual_seed(0)
    try:
        args = train_transformer.parse_arguments(["--steps", str(given.steps), "--device", given.device])
        text = python_reference() if given.text is None else read_text(given.text, given.encoding)
        if len(text) < 20 * LENGTH:
            raise ValueError(f"{given.text} is too short: {len(text)} characters, and training needs {20 * LENGTH}")
        window = WindowedAttention(WIDTH, HEADS, LENGTH, radius=8, device=args.device)
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        raise SystemExit(f"error: {error}") from None

    for layer in GatedRecurrence(4), WindowedAttention(4, heads=2, length=6, radius=2):
        mg.autograd.gradcheck(layer, mg.randn(2, 6, 4, requires_grad=True))
        print(f"{type(layer).__name__}: the gradients of the input and of all parameters are right")

    alphabet = {character: number for number, character in enumerate(sorted(set(text)))}
    model = MaskedLanguageModel(len(alphabet))
    model.layers[0].attention, model.layers[1].attention = Residual(GatedRecurrence(WIDTH)), Residual(window)
    ids = mg.tensor([alphabet[character] for character in text])
    train_ids, held_out_ids = ids[: -len(ids) // 10], ids[-len(ids) // 10 :]
    train_transformer.train(model.to(args.device), train_ids, len(alphabet), args)
    loss, accuracy, baseline = train_transformer.evaluate(model, train_ids, held_out_ids, alphabet, args)
    print(f"held-out loss {loss:.2f}  accuracy {accuracy:.2f}  unigram baseline {baseline:.2f}")


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="replace")  # a terminal may lack some of the text's characters
    main()
