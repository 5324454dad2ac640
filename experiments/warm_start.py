"""A warm start, as in Huginn: each new token's loop begins where the last token's ended.

`generate` does that with its cache. The reference here has none, and runs a pass for each token.
"""

import jax
import numpy as np
from flax import nnx

import loopjax

PROMPT, NEW_TOKENS, LOOPS = [3, 14, 15, 92, 65], 12, 2


def make_model() -> loopjax.LoopedTransformer:
    """The token is injected at every iteration, so the first state is free to hold another's."""
    config = loopjax.ModelConfig(
        vocab_size=100, context=32, width=32, heads=2, blocks=1, injection="add", tie_head=False
    )
    return loopjax.LoopedTransformer(config, nnx.Rngs(0))


def reference(model: loopjax.LoopedTransformer) -> tuple[list[int], list[float]]:
    """The new tokens, and their log-probabilities. Padding at the end changes nothing before it."""
    length = len(PROMPT) + NEW_TOKENS
    tokens, log_probs = np.zeros((1, length), int), []
    tokens[0, : len(PROMPT)] = PROMPT
    first_states = np.zeros((1, length, model.config.width), np.float32)
    for last in range(len(PROMPT) - 1, length - 1):
        output = model(tokens, loops=LOOPS, state=first_states)
        scores = np.asarray(jax.nn.log_softmax(output.logits))[0, last]
        tokens[0, last + 1] = scores.argmax()
        first_states[0, last + 1] = np.asarray(output.state)[0, last]
        log_probs.append(float(scores.max()))
    return tokens[0, len(PROMPT) :].tolist(), log_probs


def main() -> None:
    model = make_model()
    [warm] = loopjax.generate(
        model, [PROMPT], NEW_TOKENS, loops=LOOPS, warm_start=True, return_log_probs=True
    )
    [cold] = loopjax.generate(model, [PROMPT], NEW_TOKENS, loops=LOOPS)
    tokens, log_probs = reference(model)
    print(f"Cold:      {cold}\nWarm:      {warm.output}\nReference: {tokens}")
    np.testing.assert_equal(warm.output, tokens)
    np.testing.assert_allclose(warm.log_probs, log_probs, atol=1e-4)


if __name__ == "__main__":
    main()
