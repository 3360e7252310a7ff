"""Fine-tune distilgpt2 on paragraphs of unequal length, with every token weighted alike.

    python examples/language_model.py --data notes.txt more/*.md

The files are UTF-8 text with blank lines between paragraphs, of which every twentieth is held out.
Without --data it trains on a part of Python's own help.
"""

import argparse
import math
import re
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import dpengine as dp

PADDING = -100  # the label that transformers' losses leave out

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--data", nargs="+", type=Path, metavar="FILE", help="default: Python's help")
parser.add_argument("--model", default="distilbert/distilgpt2", help="default: %(default)s")
parser.add_argument("--devices", help="such as 0,1 or cpu,cpu (default: every GPU, else cpu)")
parser.add_argument("--steps", type=int, default=20, help="default: %(default)s")
parser.add_argument("--batch-size", type=int, default=4, help="per device (default: %(default)s)")
parser.add_argument("--tokens", type=int, default=64, help="most a sample (default: %(default)s)")


def main(args):
    texts = [read_text(path) for path in args.data] if args.data else [topics["specialnames"]]
    paragraphs = [p.strip() for text in texts for p in re.split(r"\n\s*\n", text) if p.strip()]
    if len(paragraphs) < 2:
        sys.exit(f"Too little text in {args.data[0]}. Give paragraphs with blank lines between.")
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    train, val = [], []
    for number, paragraph in enumerate(paragraphs):
        tokens = tokenizer.encode(paragraph + tokenizer.eos_token, verbose=False)
        (train if number % 20 else val).extend(torch.tensor(tokens).split(args.tokens))
    train_loader = DataLoader(train, args.batch_size, shuffle=True, collate_fn=padded)
    val_loader = DataLoader(val, args.batch_size, collate_fn=padded)

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    engine = dp.Engine(
        model,
        args.devices,
        step=step,
        optimizer=torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True),
        scheduler=dp.warmup_and_decay("cosine", warmup=0.1),
        clip_norm=1.0,
        hooks=[dp.hooks.Checkpoint("15 min", keep=1)],
    )
    before = engine.evaluate(val_loader)["loss"]
    after = engine.fit(train_loader, val_loader, steps=args.steps)["val/loss"][-1]
    if engine.is_main:
        print(f"Held-out perplexity: {math.exp(before):.1f} before, {math.exp(after):.1f} after")
        model.save_pretrained(engine.run_dir / "model")
        tokenizer.save_pretrained(engine.run_dir / "model")
        print(f"The model is in {engine.run_dir / 'model'}")


def step(model, batch):
    # The model averages over its own batch's tokens. With their count, a device that got short
    # paragraphs weighs less than one that got long ones. A first token is never predicted.
    predicted = (batch["labels"][:, 1:] != PADDING).sum()
    return dp.Mean(model(**batch, use_cache=False).loss, predicted)


def padded(samples):
    labels = pad_sequence(samples, batch_first=True, padding_value=PADDING)
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels != PADDING, "labels": labels}


def read_text(path):
    try:
        return path.read_text("utf-8-sig")
    except UnicodeError:
        sys.exit(f"{path} is not UTF-8 text. Save it as UTF-8.")
    except OSError as error:
        sys.exit(f"{path} can't be read ({error.strerror}). Give --data the text files themselves.")


if __name__ == "__main__":
    torch.manual_seed(0)
    main(parser.parse_args())
