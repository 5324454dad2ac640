"""Tokenize text into a folder that training reads directly."""

import argparse

import loopjax
from loopjax.cli import picked, suggest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "sources",
        nargs="+",
        metavar="FILE",
        help="text, JSON, JSON Lines, CSV or TSV (also .gz, .zst, .xz, .bz2), Parquet or Arrow; "
        "FOLDER[@SPLIT]; a glob; hf:NAME[/CONFIG][@SPLIT]; or tfds:NAME[@SPLIT]",
    )
    add(
        "--out",
        required=True,
        metavar="DIR",
        help="a new or empty folder, or one that this command wrote before",
    )
    add(
        "--tokenizer",
        default="bytes",
        help="bytes (the default), bpe:SIZE to train a BPE tokenizer, a Hugging Face hub name, or "
        "a tokenizer.json",
    )
    add(
        "--format",
        help="text, jsonl, json, csv, tsv, parquet or arrow (default: as each file's suffix says)",
    )
    add("--field", help="the field or column that holds the text (default: text)")
    add(
        "--separator",
        metavar="TEXT",
        help="the text between documents in a text file, such as '\\n\\n' (default: each file is "
        "one document)",
    )
    add(
        "--special-tokens",
        action="store_true",
        help="read text such as <|im_start|> as a special token (default: as ordinary text)",
    )
    add(
        "--workers",
        type=int,
        metavar="N",
        help="threads that tokenize (default: one for each core)",
    )


def run(args: argparse.Namespace) -> None:
    options = picked(args, "tokenizer", "field", "separator", "workers", "format", "special_tokens")
    loopjax.prepare(args.sources, args.out, **options)
    train = "train", "lm:tiny", "--workdir", "run", f"--config.data.train={args.out}"
    suggest(f"The tokens are in {args.out}.", *train)
