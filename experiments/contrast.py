"""What setting the last loop against the first does to a language model's predictions.

loopjax study contrast --workdir out --config.data.train=FILE --config.data.valid=FILE
"""

from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np
from ml_collections import ConfigDict
from scipy import special

import loopjax
from loopjax.config import pick_variant
from loopjax.config.run import parse_config
from loopjax.errors import require
from loopjax.generation.contrast import checked_contrast, contrasted
from loopjax.generation.depth import Depth
from loopjax.limits import require_counts
from loopjax.report.claims import compare
from loopjax.report.results import Row
from loopjax.runs.folder import RunFolder
from loopjax.training.tasks import make_task

# The training config, the count of seeds, and the most validation rows that are scored.
SIZES = {
    "smoke": ("lm:smoke", 1, 8),
    "demo": ("lm:tiny", 1, 1024),
    "small": ("lm:tiny", 3, 1024),
    "paper": ("lm:base", 1, 1024),
}
WEIGHTS = (0.1, 0.3, 1.0)
ROWS_AT_ONCE, WRITTEN = 8, 4


def check(config: ConfigDict, options: ConfigDict) -> None:
    require(config.task.kind == "text", "This study is of text. Leave task.kind as it is.")
    require_counts(1, **{"measure.rows": options.rows})
    model, _ = parse_config(config).text_model()
    require(model.context > WRITTEN, f"model.context must be more than {WRITTEN}.")
    for weight in np.ravel(options.weights).tolist():
        checked_contrast(model, Depth(model.loops), weight)


def measure(model: loopjax.LoopedTransformer, run: loopjax.Run) -> Iterator[Row]:
    weights = sorted({0.0, *np.ravel(run.options.weights).tolist()})
    _, task = make_task(parse_config(run.config), RunFolder(run.folder), model.tokenizer)
    losses, right = defaultdict[float, list](list), defaultdict[float, list](list)
    texts, tokens = list[list[int]](), Counter[int]()
    for batch in task.validation_batches(ROWS_AT_ONCE):
        scored, inputs = batch["weights"] > 0, batch["inputs"]
        last, first = (np.asarray(model(inputs, loops=n).logits)[scored] for n in (None, 1))
        targets = batch["targets"][scored]
        for weight in weights:
            scores = special.log_softmax(contrasted(last, first, weight), -1)
            losses[weight].append(-scores[np.arange(len(targets)), targets])
            right[weight].append(scores.argmax(-1) == targets)
        tokens.update(targets.tolist())
        texts += inputs[scored.all(1)].tolist()
        if len(texts) >= run.options.rows:
            break

    prompts, ends = [x[:-WRITTEN] for x in texts], [tuple(x[-WRITTEN:]) for x in texts]
    for weight in weights:
        written = loopjax.generate(model, prompts, WRITTEN, contrast=weight, stop_tokens=())
        values = {
            "loss": np.concatenate(losses[weight]).mean(),
            "next_token": np.concatenate(right[weight]).mean(),
            "continuation": np.mean(
                [tuple(x) == end for x, end in zip(written, ends, strict=True)]
            ),
        }
        yield from ({"metric": m, "value": x, "contrast": weight} for m, x in values.items())
    shares = np.array(list(tokens.values())) / tokens.total()
    yield {"metric": "constant_loss", "value": special.entr(shares).sum()}
    yield {"metric": "constant_next_token", "value": shares.max()}
    yield {"metric": "constant_continuation", "value": max(Counter(ends).values()) / len(ends)}


def report(results: loopjax.Results, page: loopjax.Page) -> None:
    columns = {
        "Loss (nats a token)": ("loss", ".3f"),
        "Next token right": ("next_token", ".2%"),
        f"Next {WRITTEN} right": ("continuation", ".1%"),
    }
    weights = results.where(metric="loss").distinct("contrast")
    rows = [
        [f"{w:g}", *(results.where(metric=m, contrast=w).summary(s) for m, s in columns.values())]
        for w in weights
    ]
    floors = (
        f"{results.where(metric=f'constant_{m}').mean() or 0:{s}}" for m, s in columns.values()
    )
    page.text("The logits are z + contrast x (z - z1), where z1 are those after the first loop.")
    page.table(["Contrast", *columns], [*rows, ["The best constant guess", *floors]], "effect")
    right, floor = results.where(metric="next_token"), results.where(metric="constant_next_token")
    claims = [
        compare(
            f"A contrast of {weight:g} gets more next tokens right",
            "None for this measure",
            right.where(contrast=weight),
            right.where(contrast=0),
            floor=floor,
            style=".2%",
        )
        for weight in weights[1:]
    ]
    page.claims(claims)


def get_study(size: str = "demo") -> loopjax.Study:
    config, seeds, rows = pick_variant(SIZES, size)
    return loopjax.Study(
        config,
        {"looped": {}},
        seeds,
        f"The last loop against the first ({config})",
        options={"weights": WEIGHTS, "rows": rows},
        measure=measure,
        report=report,
        check=check,
    )
