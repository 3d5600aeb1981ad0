"""Continue a text with a pretrained language model, and print it as it comes."""

import argparse
import sys
import time
import warnings

import minigrad as mg
from minigrad.models import AutoModelForCausalLM, load_tokenizer

DTYPES = {"float32": mg.float32, "bfloat16": mg.bfloat16, "float16": mg.float16}


def load(name, device, dtype=mg.float32):
    """A language model, and a tokenizer that cuts no text short."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*random until trained")  # an untrained head would answer with noise
        model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)
    tokenizer = load_tokenizer(name)
    tokenizer.no_truncation()
    return model, tokenizer


def write(model, tokenizer, prompt, **settings):
    """Print the prompt and what the model makes of it. Returns the number of new tokens."""
    if not (ids := tokenizer.encode(prompt).ids):
        raise ValueError("the prompt is empty")
    inputs = mg.tensor([ids], device=model.lm_head.weight.device)
    steps = model.stream(inputs, attention_mask=mg.ones_like(inputs), **settings)
    shown = len(tokenizer.decode(ids))
    print(prompt, end="", flush=True)
    for token in steps:
        ids.append(token.item())
        text = tokenizer.decode(ids).rstrip("\ufffd")  # a token may hold only the first bytes of a character
        print(text[shown:], end="", flush=True)
        shown = max(shown, len(text))
    print()
    return len(ids) - inputs.shape[1]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("prompt", nargs="?", default="Once upon a time", help="the text to continue")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a Hugging Face name, or a folder")
    parser.add_argument("--max-new-tokens", metavar="N", type=int, default=100, help="stop after this many")
    parser.add_argument("--temperature", type=float, default=0.8, help="higher is wilder; 0 takes the likeliest token")
    parser.add_argument("--top-k", metavar="K", type=int, default=50, help="draw from the K likeliest; 0 for all")
    parser.add_argument("--top-p", metavar="P", type=float, default=1.0, help="and from as few as together reach P")
    parser.add_argument("--seed", type=int, help="for the same text each time")
    parser.add_argument("--dtype", choices=DTYPES, default="float32", help="bfloat16 takes half the memory")
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N")
    args = parser.parse_args(argv)

    sampling = {"temperature": args.temperature, "top_k": args.top_k, "top_p": args.top_p} if args.temperature else {}
    try:
        model, tokenizer = load(args.model, args.device, DTYPES[args.dtype])
        mg.manual_seed(time.time_ns() if args.seed is None else args.seed)
        start = time.perf_counter()
        settings = {"max_new_tokens": args.max_new_tokens, "do_sample": bool(sampling), **sampling}
        count = write(model, tokenizer, args.prompt, **settings)
    except (ImportError, OSError, RuntimeError, UserWarning, ValueError) as error:
        raise SystemExit(f"error: {error}") from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    print(f"{count} tokens, {count / (time.perf_counter() - start):.0f} a second", file=sys.stderr)


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="replace")  # a terminal may lack some of the vocabulary's characters
    main()
