"""How a training step's loop keeps activations for its backward pass."""

from loopjax import backend
from loopjax.config.run import RunConfig
from loopjax.model.spec import Batch
from loopjax.recurrence.plan import Backward, Plan

# Unrolling spares copying activations into and out of a scan's stacks, which is a tenth of a step.
# Compiling then grows with the block passes, so it is for few of them, and for large ones.
MOST_UNROLLED_LOOPS = 8
MOST_UNROLLED_PASSES = {"cpu": 32, "gpu": 96, "tpu": 96}
LEAST_UNROLLED_FLOPS = {"cpu": 2.5e8, "gpu": 1e10, "tpu": 1e10}


def backward_of(config: RunConfig, plan: Plan, micro_batch: Batch) -> Backward | None:
    """None for a user's code, which may change the plan, or need any derivative of the loop."""
    model = config.transformer
    if model is None or callable(model.cell) or callable(config.objective.kind):
        return None
    most = None if config.depth.kind == "progressive" else config.depth.gradient_loops
    return Backward(most, _pays_to_unroll(config, plan, micro_batch))


def _pays_to_unroll(config: RunConfig, plan: Plan, micro_batch: Batch) -> bool:
    model, platform = config.transformer, backend.platform()
    if model is None or model.remat not in ("products", "none"):  # The others keep few.
        return False
    if not config.mesh.gather_once:  # Unrolled, each iteration's gather would be merged into one.
        return False
    rows, length = micro_batch["inputs"].shape[:2]
    tokens = rows // backend.free_row_shards(rows) * length
    return (
        model.groups == 1  # A GPU's compiler took many minutes to fuse a dozen unrolled loops.
        and plan.max_loops <= MOST_UNROLLED_LOOPS
        and model.blocks * plan.max_loops <= MOST_UNROLLED_PASSES[platform]
        and 2 * tokens * model.width * sum(model.matrix_sides) >= LEAST_UNROLLED_FLOPS[platform]
    )
