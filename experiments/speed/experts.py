"""A training step with experts, beside a dense step of equal FLOPs."""

import itertools

import jax
import numpy as np

from loopjax.model.token_flops import training_flops
from loopjax_experiments.speed.abstract import make_learner
from loopjax_experiments.speed.steps import timed_steps
from loopjax_experiments.speed.works import LOOPFORMER

ROUNDS, EXPERTS, CHOSEN = 11, 16, 2
# A plain loop, of the size at which training is compared with PyTorch.
DENSE = LOOPFORMER | {"model.injection": "none", "depth.kind": "fixed", "model.remat": "products"}
SPARSE = DENSE | {"model.experts": EXPERTS, "model.experts_per_token": CHOSEN}
SPARSE |= {"model.ffn_width": LOOPFORMER["model.ffn_width"] // CHOSEN}


def main() -> None:
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}; medians of {ROUNDS} rounds")
    sides = {"dense": DENSE, "experts": SPARSE}
    learners = {name: make_learner("lm:tiny", x, jax.devices()[:1]) for name, x in sides.items()}
    in_turn = zip(*map(timed_steps, learners.values()), strict=True)
    seconds = np.array([[x for x, _ in each] for each in itertools.islice(in_turn, ROUNDS)])
    for (name, learner), own in zip(learners.items(), seconds.T, strict=True):
        model, length = learner.config.text_model()
        flops = training_flops(model, length, model.loops)
        print(f"{name}: {np.median(own) * 1e3:,.0f} ms a step, {flops / 1e6:.1f} MFLOPs a token")
    ratios = seconds[:, 1] / seconds[:, 0]
    print(f"{np.median(ratios):.2f}x the time ({ratios.min():.2f} to {ratios.max():.2f})")


if __name__ == "__main__":
    main()
