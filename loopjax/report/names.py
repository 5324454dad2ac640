"""What a metric's name says: its title in words, and which way is better."""

from loopjax.runs.metrics import LOWER_IS_BETTER

# 1 if more is better, and -1 if less is. A report ranks by the first that a study has.
DIRECTIONS = {
    name: -1 if name in LOWER_IS_BETTER else 1
    for name in ("bits_per_byte", "accuracy", "acc_norm", "acc", "loss", "perplexity")
}
_WORDS = {"valid": "validation", "acc": "accuracy", "flops": "FLOPs"}


def in_words(key: str) -> str:
    """`valid/bits_per_byte` is "Validation bits per byte". A name with capitals or spaces stays."""
    if not key.islower() or " " in key:
        return key
    parts = key.replace("acc_norm", "normalised_acc").replace("/", "_").split("_")
    text = " ".join(_WORDS.get(part, part) for part in parts)
    return text[:1].upper() + text[1:]
