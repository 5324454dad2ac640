"""What a model must have to write or score text: causal attention, a tokenizer, and room."""

from loopjax.data.tokenizer import Tokenizer
from loopjax.errors import UserError, require
from loopjax.limits import require_counts
from loopjax.model.transformer import LoopedTransformer

# Some models declare a context of 65,536 tokens or more, which no single device could score.
LONGEST_DEFAULT_WINDOW = 4096


def language_model(model: object) -> LoopedTransformer:
    if isinstance(model, LoopedTransformer) and not model.config.outputs:
        require(
            model.config.visibility != "bidirectional",
            "With model.visibility='bidirectional' every token sees the next one, so the model "
            "can neither write nor score text. Use 'causal' or 'prefix'.",
        )
        return model
    raise UserError(
        f"This {type(model).__name__} does not predict the next token. "
        "Give a language model, such as loopjax.load returns for a run on text."
    )


def tokenizer_of(model: LoopedTransformer) -> Tokenizer:
    require(
        model.tokenizer is not None,
        "The model has no tokenizer, so it cannot read text. Put a tokenizer.json in its folder, "
        "or set model.tokenizer.",
    )
    return model.tokenizer


def window_length(model: LoopedTransformer, max_length: int | None) -> int:
    context = model.config.context
    length = min(context, LONGEST_DEFAULT_WINDOW) if max_length is None else max_length
    require_counts(1, max_length=length)
    require(
        length <= context,
        f"max_length={max_length} is past the model's context limit of {context}. Lower it.",
    )
    return length
