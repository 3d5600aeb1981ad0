"""Ask a pretrained BERT, or one from train_transformer.py --save, what fits where a sentence says [MASK]."""

import argparse
import sys
import warnings

import minigrad as mg
from minigrad.models import AutoModelForMaskedLM, load_tokenizer


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", default="the capital of france is [MASK].", help="with one [MASK] or more")
    parser.add_argument("--model", default="google-bert/bert-base-uncased", help="a Hugging Face name, or a folder")
    parser.add_argument("--top", type=int, default=3, help="how many words to show for each mask")
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N")
    args = parser.parse_args(argv)

    try:
        if "[MASK]" not in args.text:
            raise ValueError("the text has no [MASK] to fill in")
        if args.top < 1:
            raise ValueError("--top must be at least 1")
        tokenizer = load_tokenizer(args.model)
        tokenizer.no_truncation()  # a text that is too long is then an error, and no mask is cut off
        mask = "<mask>" if tokenizer.token_to_id("[MASK]") is None else "[MASK]"  # RoBERTa has the first
        if (mask_id := tokenizer.token_to_id(mask)) is None:
            raise ValueError(f"the vocabulary of {args.model} has no [MASK]")
        ids = mg.tensor([tokenizer.encode(args.text.replace("[MASK]", mask)).ids], device=args.device)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*random until trained")  # an untrained head would answer with noise
            model = AutoModelForMaskedLM.from_pretrained(args.model).to(args.device)
        with mg.no_grad():
            probabilities = model(ids).logits[ids == mask_id].softmax(-1)
    except (ImportError, OSError, RuntimeError, UserWarning, ValueError) as error:
        raise SystemExit(f"error: {error}") from None

    for number, row in enumerate(probabilities, 1):
        if len(probabilities) > 1:
            print(f"mask {number}:")
        best = row.topk(min(args.top, len(row)))
        for probability, word in zip(best.values.tolist(), best.indices.tolist()):
            token = tokenizer.decode([word], skip_special_tokens=False)
            print(f"{token.strip() or repr(token)} {probability:.4f}")


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="replace")  # a terminal may lack some of the vocabulary's characters
    main()
