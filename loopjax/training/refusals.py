"""What is refused before a run's first step: too little memory, and models unfit for its task."""

import numpy as np

from loopjax.backend import TENSOR_AXIS
from loopjax.config.run import TEXT_TASKS, RunConfig
from loopjax.data.tokenizer import Tokenizer
from loopjax.device_memory import held_bytes, require_memory
from loopjax.errors import require
from loopjax.model.network import Batch
from loopjax.model.transformer import LoopedTransformer
from loopjax.parallel.cores import are_cores
from loopjax.parallel.mesh import row_shards
from loopjax.runs.continuation import require_resumable
from loopjax.runs.folder import RunFolder
from loopjax.tasks.task import Task
from loopjax.training.step import Learner

NEXT_TOKEN_TASKS = (*TEXT_TASKS, "arithmetic", "lookups")
SMALLER_MODEL = "Lower model.width, model.ffn_width, model.blocks or model.vocab_size."
SMALLER_STEP = "Use more devices, or lower train.batch_size, train.length or model.loops."
# A block holds at least this many arrays of the stream's size at once.
LEAST_STATES = 4


def require_fitting_objective(config: RunConfig) -> None:
    """Under another shipped objective, rejected answers and rewards would go unread."""
    task, objective = config.task.kind, config.objective.kind
    for own_task, own_objective in (("preferences", "dpo"), ("rollouts", "grpo")):
        require(
            callable(task)
            or callable(objective)
            or (task == own_task) == (objective == own_objective),
            f"task.kind={own_task!r} and objective.kind={own_objective!r} need each other, and "
            f"this run has {task!r} and {objective!r}. Start from finetune:{own_objective}.",
        )
    if task != "rollouts":
        return
    depth, model = config.depth, config.transformer
    require(
        depth.kind == "fixed" and not (depth.extra or depth.ramp_steps or config.reuse.share),
        "The loss of a sampled answer must be computed at the depth that generated it. Leave out "
        "depth.kind, depth.extra, depth.ramp_steps and reuse.share, and set model.loops or "
        "task.readout.",
    )
    require(
        not model or model.cache_sharing != "last",
        "With model.cache_sharing='last', a training pass cannot reproduce the probabilities with "
        "which an answer was sampled. Train with model.cache_sharing='none'.",
    )


def smaller_step(learner: Learner) -> str:
    """What to change when this step does not fit, of what it has not used already."""
    config, mesh, changes = learner.config, learner.mesh, []
    model, tensor = config.transformer, 2 * mesh.shape[TENSOR_AXIS]
    if config.train.micro_batches < config.train.batch_size // row_shards(mesh):
        changes.append("Raise train.micro_batches.")
    if model and model.remat != "block":
        changes.append("Set model.remat=block.")
    if config.mesh.gather_once and mesh.shape["fsdp"] > 1:
        changes.append("Set mesh.gather_once=False.")
    sizes = (model.key_heads, model.hidden_width, mesh.size) if model else (1,)
    if not are_cores(mesh) and all(size % tensor == 0 for size in sizes):
        changes.append(f"Set mesh.tensor={tensor}.")
    return " ".join([*changes, SMALLER_STEP])


def require_room_to_start(learner: Learner) -> None:
    """By lower bounds, which need nothing to be built."""
    config, mesh, state = learner.config, learner.mesh, learner.abstract_state
    held = held_bytes(state) + held_bytes([state.parameters[name] for name in learner.trained])
    require_memory(held, mesh, "the weights, their gradients and the optimizer", SMALLER_MODEL)
    if config.task.kind in TEXT_TASKS:
        model, length = config.text_model()
        parts = config.train.micro_batches * row_shards(mesh)
        states = LEAST_STATES * 4 * config.train.batch_size // parts * length * model.width
        needed = held + states // mesh.shape[TENSOR_AXIS]
        require_memory(needed, mesh, "a step", smaller_step(learner))


def require_fitting_teacher(learner: Learner, task: Task, folder: RunFolder) -> None:
    if not learner.teacher:
        return
    teacher, name = learner.teacher.skeleton, learner.config.train.teacher
    if teacher.arc_tasks and teacher.arc_tasks.tasks and task.arc_tasks:
        require(
            task.arc_tasks.agrees_with(teacher.arc_tasks),
            f"train.teacher={name} was trained with other identifiers or views of the ARC tasks. "
            "Train with the teacher's files, seed and task.views.",
        )
    if teacher.tokenizer and isinstance(task.tokenizer, Tokenizer):
        require(
            task.tokenizer.ending_like(teacher.tokenizer) == teacher.tokenizer,
            f"train.teacher={name} has another tokenizer than this run, so it cannot read these "
            "ids. Set data.tokenizer to the teacher.",
        )
    if 0 < folder.newest_step() < learner.config.train.steps:
        for key, value, fault in folder.record().get("cannot_resume_if_teacher", ()):
            if getattr(learner.teacher.settings, key, None) == value:
                require_resumable(folder, fault)


def require_fitting_visibility(learner: Learner, batch: Batch) -> None:
    """The model and its teacher must read the task as they were made to, blind to its targets."""
    config, teacher = learner.config, learner.teacher and learner.teacher.skeleton
    kind = config.task.kind
    readers = {"The model": learner.skeleton, f"train.teacher={config.train.teacher}": teacher}
    for name, network in readers.items():
        if not isinstance(network, LoopedTransformer):
            continue
        visibility = network.config.visibility
        require(
            visibility != "prefix" or "prefix" in batch,
            f"{name} has model.visibility='prefix', which needs task.kind='answers' or a task "
            "whose batches have `prefix`: for each row, the number of first tokens that attend to "
            "one another. Give it such a task, or use a causal model.",
        )
        if visibility == "bidirectional":
            require(
                not (_predicts_next_tokens(batch) if callable(kind) else kind in NEXT_TOKEN_TASKS),
                f"{name} has model.visibility='bidirectional', so it would see the next tokens, "
                "which are this task's targets. Use a causal model.",
            )


def _predicts_next_tokens(batch: Batch) -> bool:
    inputs, targets, weights = (np.asarray(batch[x]) for x in ("inputs", "targets", "weights"))
    if inputs.ndim != 2 or not inputs.shape == targets.shape == weights.shape:
        return False
    segments = np.asarray(batch.get("segments", np.zeros_like(inputs)))
    scored = (weights[:, :-1] > 0) & (segments[:, :-1] == segments[:, 1:])
    following = inputs[:, 1:][scored]
    # One label that happens to be the id of the padding after it shows nothing.
    return len(np.unique(following)) > 1 and np.array_equal(following, targets[:, :-1][scored])
