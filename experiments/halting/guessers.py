"""What a test set is worth: how well it is guessed, and how many of its questions differ."""

import collections
from collections.abc import Callable, Hashable

from loopjax.model.network import Batch
from loopjax.tasks.questions import QuestionTask

FITTED_ON = 8192
# What each guesser sees of a question. None of them computes anything.
VIEWS: tuple[Callable[[list[int]], Hashable], ...] = (
    len,
    lambda tokens: tuple(tokens[:2]),
    lambda tokens: (*tokens[:2], tokens[-1]),
    lambda tokens: (*tokens[:3], *tokens[-2:]),
    lambda tokens: tuple(sorted(tokens)),
)


def guess_accuracy(task: QuestionTask, test: Batch) -> float:
    """The best of a constant answer, and of training's commonest answer for each view."""
    train, asked = _questions(task.held_out("train", FITTED_ON)), _questions(test)
    usual = collections.Counter(answer for _, answer in train).most_common(1)[0][0]
    right = [max(collections.Counter(answer for _, answer in asked).values())]
    for view in VIEWS:
        seen: dict[Hashable, collections.Counter] = collections.defaultdict(collections.Counter)
        for tokens, answer in train:
            seen[view(tokens)][answer] += 1
        guesses = {key: counts.most_common(1)[0][0] for key, counts in seen.items()}
        right.append(sum(guesses.get(view(tokens), usual) == answer for tokens, answer in asked))
    return max(right) / len(asked)


def distinct_questions(task: QuestionTask, test: Batch) -> int:
    """Equivalent questions count as one."""
    return len({task.normal_form(tokens) for tokens, _ in _questions(test)})


def _questions(batch: Batch) -> list[tuple[list[int], int]]:
    rows = zip(batch["inputs"], batch["targets"], batch["weights"].argmax(1), strict=True)
    return [(inputs[1:at].tolist(), int(targets[at])) for inputs, targets, at in rows]
