"""Refuses, with one message, a run that its machine's memory cannot hold."""

from loopjax.backend import TENSOR_AXIS
from loopjax.config.run import TEXT_TASKS
from loopjax.device_memory import held_bytes, require_memory
from loopjax.parallel.mesh import row_shards
from loopjax.training.step import Learner

SMALLER_MODEL = "Lower model.width, model.ffn_width, model.blocks or model.vocab_size."
SMALLER_STEP = (
    "Raise train.micro_batches, set model.remat=block, or lower train.batch_size, train.length or "
    "model.loops."
)
# A block holds at least this many arrays of the stream's size at once.
LEAST_STATES = 4


def require_room_to_start(learner: Learner) -> None:
    """By lower bounds, which need nothing to be built."""
    config, mesh, state = learner.config, learner.mesh, learner.abstract_state
    held = held_bytes(state) + held_bytes([state.parameters[name] for name in learner.trained])
    require_memory(held, mesh, "the weights, their gradients and the optimizer", SMALLER_MODEL)
    if config.task.kind in TEXT_TASKS:
        model, length = config.text_model()
        parts = config.train.micro_batches * row_shards(mesh)
        states = LEAST_STATES * 4 * config.train.batch_size // parts * length * model.width
        require_memory(held + states // mesh.shape[TENSOR_AXIS], mesh, "a step", SMALLER_STEP)
