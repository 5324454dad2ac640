"""What a sampled answer earns, and how that compares with the others to its prompt."""

import copy
import math
from collections.abc import Callable
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from loopjax.data.messages import calls_of
from loopjax.data.tokenizer import Tokenizer
from loopjax.errors import require
from loopjax.tasks.rollouts import Prompt, PromptData

# Keeps a group whose rewards differ only by rounding from being scaled up.
LEAST_SPREAD = 1e-6
# A user's reward is known by what it gives to made-up answers to so many prompts.
TRIED_PROMPTS = 4


class Sample(NamedTuple):
    prompt: Prompt
    # With the token that ended it, if one did.
    tokens: list[int]
    depths: list[float]
    ended: bool


# Whether a sample is an exact match. The rules for that are evaluation's, which lies above.
Judge = Callable[[Tokenizer, Sample], bool]


def require_comparable(task: PromptData) -> None:
    """An exact match could never reward these."""
    for _, example in (*task.train, *task.valid):
        answer = example.messages[-1]
        require(
            answer.get("content", "").strip() and not calls_of(answer),
            f"{example.place}: the answer is not text alone, so nothing could match it. Remove "
            "the row, or give a task.reward.",
        )


def own_reward(task: PromptData, sample: Sample) -> float:
    """From the user's function."""
    example, written = sample.prompt.example, sample.tokens[: -1 if sample.ended else None]
    *asked, answer = example.messages
    known: dict[str, Any] = {
        "prompt": asked if example.is_chat else asked[0]["content"],
        "completion": task.tokenizer.decode(written),
        "answer": answer.get("content", ""),
        "depths": sample.depths,
        "ended": sample.ended,
        **example.fields,
    }
    assert task.keys.reward
    # Copies, since a function that changed a row would not do so again in a resumed run.
    given = {name: copy.deepcopy(known[name]) for name in task.keys.reward_arguments}
    reward = task.keys.reward(**given)
    require(
        isinstance(reward, Real | np.bool_) and math.isfinite(reward),
        f"task.reward must return one finite number, and gave {reward!r:.60} for an answer to "
        f"{example.place}.",
    )
    return float(reward)


def tried_rewards(task: PromptData) -> list[float]:
    """Of the answers to the first prompts, of parts of them, and of one another's."""
    prompts = task.train[:TRIED_PROMPTS]
    texts = [str(each.get("content", "")) for _, x in prompts for each in x.messages[-2:]]
    texts += [f"{text} {text}" for text in texts[:2]] + [text[: len(text) // 2] for text in texts]
    rewards = []
    for prompt in prompts:
        for ids in task.tokenizer.encode_prompts(texts, start=False):
            tokens = [*ids.tolist(), 0]  # The last stands for the end token, and is not read.
            rewards.append(own_reward(task, Sample(prompt, tokens, [1.0] * len(tokens), True)))
    return rewards


def advantages(rewards: Float[np.ndarray, "prompts group"]) -> Float[np.ndarray, "prompts group"]:
    """How far each lies above its group's mean, in that group's standard deviations."""
    spread = rewards.std(1, ddof=1, keepdims=True)
    return (rewards - rewards.mean(1, keepdims=True)) / (spread + LEAST_SPREAD)
