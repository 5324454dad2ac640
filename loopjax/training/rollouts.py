"""Makes a step's batch from answers that the current model writes, and from their rewards."""

import logging
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from loopjax.data.generation_config import end_tokens
from loopjax.data.turns import Marked
from loopjax.errors import require
from loopjax.generation.generate import generate
from loopjax.generation.language_model import language_model
from loopjax.generation.result import Generated
from loopjax.halting.readouts import make_exit
from loopjax.model.network import Batch, Network
from loopjax.model.spec import RunSpec
from loopjax.parallel import hosts
from loopjax.recurrence.plan import Plan
from loopjax.tasks.rollouts import Prompt, PromptData, RolloutKeys
from loopjax.training.objectives.grpo import LOGGED
from loopjax.training.rewards import Judge, Sample, advantages, own_reward, require_comparable

log = logging.getLogger("loopjax")

IDLE_STEPS = 5


class Rollouts:
    """A batch follows from the seed, the step and the weights alone, so a run resumes exactly."""

    def __init__(self, task: PromptData, skeleton: Network, judge: Judge | None) -> None:
        self._task, self._keys, self._judge = task, task.keys, judge
        self._steps, self._has_varied = 0, False
        if not task.keys.reward:
            require_comparable(task)
        if exit := make_exit(task.keys.readout, task.keys.threshold):
            config = language_model(skeleton).config
            skeleton.check_readout(exit.readout)
            require(
                not (config.routes or config.mixes_states),
                "task.readout cannot be used with this model, whose router already decides how "
                "much of each loop a token takes. Leave it out.",
            )

    def batch(self, step: int, model: Network) -> Batch:
        """Batch number `step`, from 0. The answers to one prompt are in adjacent rows."""
        task, keys = self._task, self._keys
        prompts = [prompt for prompt in task.prompts(step) for _ in range(keys.group_size)]
        seed = task.seed << 31 | step
        samples, written = self._write(model, prompts, temperature=keys.temperature, seed=seed)
        rewards = self._rewards(samples)
        loops_used = np.array([sum(sample.depths) for sample in samples])
        groups = (rewards - keys.loop_cost * loops_used).reshape(-1, keys.group_size)
        by_answer = {
            "advantage": advantages(groups).ravel(),
            "reward": rewards,
            "loops_used": loops_used,
            "answer_tokens": [len(sample.tokens) for sample in samples],
            "cut_answers": [not sample.ended for sample in samples],
            "varied_groups": np.repeat(np.ptp(groups, axis=1) > 0, keys.group_size),
        }
        self._watch(by_answer["varied_groups"], samples[0], rewards[0])
        batch = task.rows(list(map(_marked, samples)))
        is_answer = batch["weights"] > 0
        if keys.readout:
            batch["exit_loops"] = self._depths(model, batch)
            # The decoder's own, as rounding may tip a readout that lies at its threshold.
            batch["exit_loops"][is_answer] = np.concatenate([x.depths for x in samples])
        batch["sampled_log_probs"] = np.zeros_like(batch["weights"])
        batch["sampled_log_probs"][is_answer] = np.concatenate(
            [each.sampling_log_probs for each in written]
        )
        batch |= {name: np.asarray(values, np.float32) for name, values in by_answer.items()}
        return batch | {"temperature": np.array(keys.temperature, np.float32)}

    def _watch(self, varied: Any, sample: Sample, reward: float) -> None:
        """A reference that is spelt otherwise than the model's answers looks like slow learning."""
        self._steps += 1
        self._has_varied |= bool(np.any(varied))
        if self._steps == IDLE_STEPS and not self._has_varied:
            example, text = sample.prompt.example, self._task.tokenizer.decode(sample.tokens)
            log.warning(
                f"In {IDLE_STEPS} steps, no two answers to a prompt have had different rewards, so "
                f"nothing was learned. For {example.place}, the model wrote {text!a:.80} and got "
                f"{reward:g}. The row's answer is {example.messages[-1].get('content')!a:.80}."
            )

    def scores(self, model: Network, depths: Sequence[int]) -> dict[str, float]:
        """Of a greedy answer to each held-out prompt, at the trained depth and at `depths`."""
        scores = {}
        for loops in sorted({model.loops, *depths}) if self._task.valid else ():
            samples, _ = self._write(model, self._task.valid, loops=loops)
            reward = scores[f"valid/reward_at_{loops}"] = float(self._rewards(samples).mean())
            if loops == model.loops:
                used = np.mean([sum(sample.depths) for sample in samples])
                scores |= {"valid/reward": reward, "valid/loops_used": float(used)}
        return scores

    def _write(
        self, model: Network, prompts: Sequence[Prompt], **options: Any
    ) -> tuple[list[Sample], list[Generated]]:
        keys = self._keys
        written = generate(
            model,
            [prompt.ids for prompt in prompts],
            keys.max_new_tokens,
            readout=keys.readout,
            threshold=keys.threshold,
            # The loss is of the model's whole distribution, which its own settings might trim.
            generation_config=False,
            return_log_probs=True,
            **options,
        )
        ends = end_tokens(model.generation_config, model.tokenizer)
        samples = [
            Sample(prompt, each.output, list(each.depths), each.output[-1] in ends)
            for prompt, each in zip(prompts, written, strict=True)
        ]
        return samples, written

    def _rewards(self, samples: Sequence[Sample]) -> Float[np.ndarray, " samples"]:
        task = self._task
        if not self._keys.reward:
            assert self._judge
            return np.array([self._judge(task.tokenizer, sample) for sample in samples], float)
        rewards = []
        with hosts.together():  # A user's function might give each host another number.
            if hosts.is_first():
                rewards = [own_reward(task, sample) for sample in samples]
        return np.array(hosts.exchange(rewards)[0])

    def _depths(self, model: Network, batch: Batch) -> Int[np.ndarray, "batch length"]:
        """The decoder does not report those of a prompt's tokens, which leave early too."""
        exit = make_exit(self._keys.readout, self._keys.threshold)
        return np.array(_exit_loops(model, batch, RunSpec(Plan.fixed(model.loops), exit)))


@jax.jit
def _exit_loops(model: Network, batch: Batch, spec: RunSpec) -> Int[Array, "batch length"]:
    depths = model.forward(batch, spec).exit_loops
    assert depths is not None
    return jax.lax.with_sharding_constraint(depths[0], PartitionSpec())  # For every host to read.


def _marked(sample: Sample) -> Marked:
    ids = np.array([*sample.prompt.ids, *sample.tokens], np.int32)
    return Marked(ids, np.arange(len(ids)) >= len(sample.prompt.ids))


def rollout_shapes(keys: RolloutKeys, rows: int, length: int) -> dict[str, jax.ShapeDtypeStruct]:
    """What a batch of rollouts has beyond one of answers."""
    sizes: dict[str, tuple[int, ...]] = dict.fromkeys(("advantage", *LOGGED), (rows,))
    sizes |= {"sampled_log_probs": (rows, length), "temperature": ()}
    shapes = {name: jax.ShapeDtypeStruct(size, np.float32) for name, size in sizes.items()}
    if keys.readout:
        shapes["exit_loops"] = jax.ShapeDtypeStruct((rows, length), np.int32)
    return shapes
