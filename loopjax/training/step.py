"""The compiled training step, and the sharded state that it updates."""

import copy
import fnmatch
import functools
import inspect
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int, PyTree

from loopjax.backend import batch_axes
from loopjax.config.run import RunConfig
from loopjax.errors import UserError, require
from loopjax.layers.casts import cast_kernels, with_casts
from loopjax.layers.experts import BIASES
from loopjax.layers.parameters import (
    Parameters,
    buffers,
    draw_parameters,
    named_parameters,
    skeleton_of,
    with_parameters,
)
from loopjax.layers.variables import change_to
from loopjax.model.dtypes import reconfigured
from loopjax.model.network import Batch, Network, as_teacher
from loopjax.model.output import CHANGE
from loopjax.model.spec import objective_batch
from loopjax.parallel.mesh import row_shards
from loopjax.parallel.sharding import gathered, layouts_like, on_own_rows, scattered
from loopjax.pretrained.loading import open_model
from loopjax.recurrence.plan import Tally
from loopjax.runs.saved import Saved
from loopjax.training.convergence import tally_terms
from loopjax.training.guard import Guard, optimizer_unless, unless
from loopjax.training.health import SKIPS, SQUARES
from loopjax.training.objectives import make_objective
from loopjax.training.objectives.terms import (
    Carries,
    DrawsRowDepths,
    Term,
    call_objective,
    depth_of_step,
    first_carry,
    needs_reference,
    require_side_terms,
    shapes_of,
    with_side_losses,
)
from loopjax.training.optimizer import (
    learning_rate,
    make_optimizer,
    require_exceptions_found,
    trained_names,
)
from loopjax.training.reuse import draw_stops
from loopjax.training.step_inputs import Rows, Shared, batch_and_spec, draw_inputs, in_micro_batches

# How often devices sum their gradients. Under "iteration" they gather the weights as often, and
# otherwise once in a step.
Exchange = Literal["step", "micro_batch", "iteration"]
# Under "iteration", whole gradients of this size may wait on a GPU to be summed in one collective.
WAITING_GRADIENT_BYTES = 2**28
# Changes that cancel leave about this much rounding, which must not count as a direction.
NO_CHANGE = 1e-4


class TrainState(NamedTuple):
    """A part that a run does not use is empty. A checkpoint holds each under its name here."""

    step: Int[Array, ""]
    parameters: Parameters
    optimizer: optax.OptState
    average: Parameters
    teacher: Parameters
    guard: Guard
    # The objective's, with a row for each example. None until there is a batch to shape it.
    carry: PyTree = None


class Learner:
    """Everything that is compiled for one config on one mesh. Call it under `jax.set_mesh`."""

    def __init__(self, config: RunConfig, mesh: Mesh) -> None:
        self.config, self.mesh, source = config, mesh, config.train.teacher
        require(
            not (config.transformer and config.transformer.cache_budget),
            "A number in model.cache_sharing makes tokens run one after another, so it is for "
            "inference only. Train with model.cache_sharing 'none' or 'first', and give the "
            "number to loopjax.load as cache_sharing.",
        )
        self.objective = make_objective(config.objective)
        self.has_carry = isinstance(self.objective, Carries)
        # Then the state's `teacher` holds the first values of what moves, and shares the rest.
        self.teaches_itself = needs_reference(self.objective) and not source
        is_taught = bool(source) or self.teaches_itself
        _require_arguments(self.objective, carry=self.has_carry, teacher=is_taught)
        self.teacher = _open_teacher(config) if source else None
        self.skeleton: Network = skeleton_of(config.make_network)
        # The depth that a step's plan is drawn around.
        self.loops = depth_of_step(self.objective, self.skeleton)
        shapes = named_parameters(self.skeleton)
        _require_no_streams(shapes)
        # Buffers that a pattern freezes stay as they are, too.
        self.moving = trained_names(config.optimizer, shapes)
        self.trained = [name for name in self.moving if name not in buffers(self.skeleton)]
        if "optimizer.muon_except" in config.chosen:  # A recipe's may be for a part that is gone.
            require_exceptions_found(config.optimizer, shapes)
        if "model.balance_rate" in config.chosen:
            _require_biases_move(shapes, self.moving)
        self.optimizer = make_optimizer(config.optimizer, config.train.steps, self.skeleton)

        taught = named_parameters(self.teacher and self.teacher.skeleton)
        abstract = jax.eval_shape(self._state_from, shapes, taught)
        self.shardings: Any = layouts_like(self.skeleton, abstract, mesh)._replace(
            teacher=layouts_like(self.skeletons[1], abstract.teacher, mesh)
        )
        self.abstract_state: TrainState = jax.tree.map(
            lambda x, layout: x.update(sharding=layout), abstract, self.shardings
        )
        self.by_row = by_row = NamedSharding(mesh, PartitionSpec(batch_axes(mesh)))
        self.exchange: Exchange = "step" if config.mesh.gather_once else "iteration"
        self.step = self._compiled_step()
        self.first_carry = jax.jit(self._first_carry, out_shardings=by_row)
        self._variants: dict[tuple, Learner] = {}

    def running(
        self, remat: str | None, micro_batches: int, exchange: Exchange | None = None
    ) -> "Learner":
        """The same run, with the work of its step laid out in another way."""
        config, exchange = self.config, exchange or self.exchange
        if (key := (remat, micro_batches, exchange)) not in self._variants:
            other = self._variants[key] = copy.copy(self)
            train, model = replace(config.train, micro_batches=micro_batches), config.model
            mesh = replace(config.mesh, gather_once=exchange != "iteration")
            if remat is not None:
                model = replace(model, remat=remat)  # type: ignore[arg-type, call-arg]
                other.skeleton = reconfigured(self.skeleton, remat=remat)
            other.config = replace(config, model=model, train=train, mesh=mesh)
            other.exchange = exchange
            other.step = other._compiled_step()
        return self._variants[key]

    @property
    def skeletons(self) -> tuple[Network, Network | None]:
        """The model's, and its teacher's."""
        if self.teaches_itself:
            return self.skeleton, self.skeleton
        return self.skeleton, self.teacher.skeleton if self.teacher else None

    @property
    def runs_own_rows(self) -> bool:
        """A user's code may take a statistic over the batch, so it must see every device's rows."""
        model = self.config.transformer
        return bool(model and not model.own_code and isinstance(self.config.objective.kind, str))

    def _compiled_step(self) -> Any:
        whole = NamedSharding(self.mesh, PartitionSpec())
        layouts = self.shardings._replace(carry=self.by_row), whole
        on_gpu = isinstance(self.mesh, Mesh) and self.mesh.devices.flat[0].platform == "gpu"
        options = None
        if self.exchange == "iteration" and on_gpu:
            # XLA's own limit is on a device's part, so a larger mesh would keep more waiting.
            part = WAITING_GRADIENT_BYTES // self.mesh.shape["fsdp"]
            options = {"xla_gpu_reduce_scatter_combine_threshold_bytes": part}
        return jax.jit(
            self._step, donate_argnums=0, out_shardings=layouts, compiler_options=options
        )

    def first_state(self, parameters: Parameters | None = None) -> TrainState:
        """State born sharded, from the seed or from given parameters, which it consumes."""
        if parameters is None:
            parameters = self.drawn(self.shardings.parameters)
        teacher = named_parameters(self.teacher.load(self.mesh)) if self.teacher else {}
        make = jax.jit(self._state_from, donate_argnums=(0, 1), out_shardings=self.shardings)
        return make(parameters, teacher)

    def network(self, parameters: Parameters) -> Network:
        return with_parameters(self.skeleton, parameters)

    def teacher_network(self, parameters: Parameters, taught: Parameters) -> Network | None:
        if self.teaches_itself:
            return self.network(parameters | taught)
        return self.teacher and as_teacher(with_parameters(self.teacher.skeleton, taught))

    def drawn(self, names: Collection[str]) -> Parameters:
        """The first values of these parameters, from the seed."""
        layouts = {name: self.shardings.parameters[name] for name in names}
        return draw_parameters(self.config.make_network, self.config.seed, layouts)

    def _trained(self, parameters: Parameters) -> Parameters:
        return {name: parameters[name] for name in self.trained}

    def _state_from(self, parameters: Parameters, teacher: Parameters) -> TrainState:
        optimizer = _strongly_typed(self.optimizer.init(self._trained(parameters)))
        average = jax.tree.map(jnp.copy, parameters) if self.config.optimizer.average_decay else {}
        if self.teaches_itself:
            teacher = {name: jnp.copy(parameters[name]) for name in self.moving}
        step = jnp.zeros((), jnp.int32)
        return TrainState(step, parameters, optimizer, average, teacher, Guard.first())

    def _first_carry(self, state: TrainState, batch: Batch, seed: Int[Array, ""]) -> PyTree:
        rows, shared, _ = draw_inputs(self.config, self.loops, state.step, batch, seed)
        given = objective_batch(*batch_and_spec(self.config, rows, shared))
        carry = first_carry(self.objective, self.network(state.parameters), given)
        size = self.config.train.batch_size
        require(
            all(jnp.shape(x)[:1] == (size,) for x in jax.tree.leaves(carry)),
            f"Each array of an objective's carry needs a row for each of the {size} examples, so "
            f"that devices and micro-batches can share it out. It is {shapes_of(carry)}.",
        )
        return _strongly_typed(carry)

    def _step(
        self, state: TrainState, batch: Batch, seed: Int[Array, ""]
    ) -> tuple[TrainState, dict[str, Term]]:
        config, carry = self.config, state.carry
        rows, shared, drawn = draw_inputs(self.config, self.loops, state.step, batch, seed)
        if self.has_carry and carry is None:  # as in planning, which has only `abstract_state`
            carry = self._first_carry(state, batch, seed)
        models = state.parameters, state.teacher
        sums, terms, carried = self._sharded_gradient(models, rows._replace(carry=carry), shared)
        divisor = terms["loss"].divisor
        gradients = jax.tree.map(lambda total: total / divisor, sums)
        gradient_squares = self._squares(gradients)
        norm = jnp.sqrt(gradient_squares.sum())
        limit = config.optimizer.skip_above
        guard, skips = state.guard.after(state.step, terms["loss"].total, norm, limit)

        before = self._trained(state.parameters)
        with jax.default_matmul_precision("highest"):  # Accelerators would round Muon's matmuls.
            updates, optimizer = self.optimizer.update(gradients, state.optimizer, before)
        updates = jax.tree.map(lambda update: jnp.where(skips, 0, update), updates)
        trained = optax.apply_updates(before, updates)
        changed = self._changed_buffers(state.parameters, terms)
        changed = unless(skips, changed, {name: state.parameters[name] for name in changed})
        terms = {name: term for name, term in terms.items() if not name.startswith(CHANGE)}
        state = state._replace(
            step=state.step + 1,
            parameters=state.parameters | trained | changed,
            optimizer=optimizer_unless(skips, optimizer, state.optimizer),
            average=self._averaged(state, trained, changed),
            guard=guard,
            carry=unless(skips, carried, carry),
        )

        squares = jnp.stack([gradient_squares, *map(self._squares, (updates, trained))])
        gauges = {
            "learning_rate": learning_rate(config.optimizer, shared.step, config.train.steps),
            "gradient_norm": norm,
            "parameter_norm": jnp.sqrt(squares[-1].sum()),
            SQUARES: squares,
            SKIPS: jnp.stack([skips, guard.skipped.sum(), guard.total]),
        }
        if not drawn.plan.seeks_fixed_point:
            gauges["loops"] = drawn.loops
        if drawn.plan.keeps_gradient is not None:
            gauges["gradient_loops"] = drawn.gradient_loops
        if config.depth.is_unbounded:
            gauges["depth_clipped"] = drawn.clipped
        terms |= {name: Term(jnp.float32(value), jnp.float32(1)) for name, value in gauges.items()}
        return state, terms

    def _squares(self, arrays: Parameters) -> Float[Array, " trained"]:
        return jnp.stack([jnp.square(jnp.float32(arrays[name])).sum() for name in self.trained])

    def _averaged(self, state: TrainState, trained: Parameters, changed: Parameters) -> Parameters:
        if not (decay := self.config.optimizer.average_decay):
            return {}
        # Corrected for its start, as Adam's averages are, so the first weights have no part.
        share = (1 - decay) / -jnp.expm1((state.step + 1) * jnp.log1p(decay - 1))
        average = state.average | changed
        for name, value in trained.items():
            moved = average[name] + share * (value - average[name])
            average[name] = moved.astype(value.dtype)
        return average

    def _sharded_gradient(
        self, models: tuple[Parameters, ...], rows: Rows, shared: Shared
    ) -> tuple[Parameters, dict[str, Term], PyTree]:
        layouts = self.shardings.parameters, self.shardings.teacher
        if self.exchange == "iteration" or row_shards(self.mesh) == 1:
            return self._summed_gradient((*models, {}), rows, shared)
        if not self.runs_own_rows:
            return self._summed_gradient((*map(gathered, models, layouts), {}), rows, shared)

        (parameters, taught), casts = models, {}
        if self.mesh.shape["fsdp"] > 1:
            # A trained kernel stays to take the gradient. Nothing reads it, so it is not gathered.
            every, of_teacher = map(cast_kernels, self.skeletons, (parameters, parameters | taught))
            taught_casts = {name: cast for name, cast in of_teacher.items() if name in taught}
            casts = {name: every.pop(name) for name in self.trained if name in every}
            parameters, taught = parameters | every, taught | taught_casts
        alike = {name: layouts[0][name] for name in casts}
        scatter = functools.partial(scattered, layouts=layouts[0])
        local = functools.partial(self._summed_gradient, scatter=scatter)
        gradient = on_own_rows(local, (*layouts, alike), self.trained, self.mesh)
        return gradient((parameters, taught, casts), rows, shared)

    def _changed_buffers(self, parameters: Parameters, terms: dict[str, Term]) -> Parameters:
        changed, variables = {}, buffers(self.skeleton)
        for name in self.moving:
            if CHANGE + name in terms:
                term, old = terms[CHANGE + name], parameters[name]
                change = term.total / term.weight
                if size := variables[name].get_metadata().get("step_size"):
                    change = size * jnp.sign(change) * (abs(change) > NO_CHANGE)
                if not jnp.issubdtype(old.dtype, jnp.floating):
                    change = change.round().astype(int)
                changed[name] = (old + change).astype(old.dtype)
        return changed

    def _summed_gradient(
        self,
        weights: tuple[Parameters, ...],
        examples: Rows,
        shared: Shared,
        scatter: Callable[[Parameters], Parameters] = dict,
    ) -> tuple[Parameters, dict[str, Term], PyTree]:
        """The summed loss's gradient, and the objective's terms and carry, of all micro-batches."""
        parameters, taught, casts = weights
        scatters_each = self.exchange == "micro_batch"
        teacher = self.teacher_network(parameters, taught)

        def loss(trained: Parameters, tally: Tally | None, rows: Rows) -> tuple[Array, tuple]:
            model = with_casts(self.network(parameters | trained), casts)
            batch, spec = batch_and_spec(self.config, rows, shared)
            spec = spec.but(plan=replace(spec.plan, tally=tally))
            if self.config.reuse.share:
                spec = spec.but(
                    depth=draw_stops(self.config.reuse, model, batch, spec, shared.step)
                )
            given = objective_batch(batch, spec)
            terms, carry = call_objective(
                self.objective, model, given, shared.key, rows.carry, teacher
            )
            if callable(self.config.objective.kind):
                require_side_terms(model, given, terms)
            terms = _with_assignments(with_side_losses(terms), model, parameters)
            return terms["loss"].total, (terms, _strongly_typed(carry))

        def gradient(rows: Rows) -> tuple[tuple[Parameters, dict[str, Term]], PyTree]:
            inputs = self._trained(parameters), shared.plan.tally, rows
            (sums, tally), (terms, carry) = jax.grad(loss, (0, 1), has_aux=True)(*inputs)
            if tally:
                terms |= tally_terms(tally)
            return (scatter(sums) if scatters_each else sums, terms), carry

        if (count := self.config.train.micro_batches) == 1:
            (sums, terms), carry = gradient(examples)
        else:
            examples = self._grouped_by_depth(examples, shared)
            (sums, terms), carry = in_micro_batches(gradient, examples, count)
        return sums if scatters_each else scatter(sums), terms, carry

    def _grouped_by_depth(self, examples: Rows, shared: Shared) -> Rows:
        """A micro-batch runs as long as its deepest row, so rows of like depth go together."""
        if self.has_carry or not isinstance(self.objective, DrawsRowDepths):
            return examples
        batch = objective_batch(*batch_and_spec(self.config, examples, shared))
        if (loops := self.objective.loops_by_row(self.skeleton, batch, shared.key)) is None:
            return examples
        order = jnp.argsort(loops).reshape(self.config.train.micro_batches, -1).T.ravel()
        return jax.tree.map(lambda x: x[order], examples)


def _with_assignments(
    terms: dict[str, Term], model: Network, before: Parameters
) -> dict[str, Term]:
    """Adds the changes to buffers that were made in place, as a network of one's own makes them."""
    terms = dict(terms)
    for name, variable in buffers(model).items():
        if (change := change_to(variable, before[name])) is not None:
            total, weight = terms.get(CHANGE + name, (0, jnp.ones(())))
            terms[CHANGE + name] = Term(total + weight * change, weight)
    return terms


def _require_no_streams(shapes: Parameters) -> None:
    """The transformer hands its blocks and cells their keys, and holds none."""
    for name, shape in shapes.items():
        require(
            not jnp.issubdtype(shape.dtype, jax.dtypes.prng_key),
            f"Your network keeps a random key in {name}, which a loop would use again in every "
            "iteration. Give loopjax.loop a key, such as batch['keys'][0], and draw from tick.key.",
        )


def _require_biases_move(every: Collection[str], moving: Collection[str]) -> None:
    require(
        fnmatch.filter(moving, BIASES) or not fnmatch.filter(every, BIASES),
        "model.balance_rate has no effect, as optimizer.only or optimizer.frozen freezes the "
        f"routers' biases. Add '{BIASES}' to optimizer.only, or leave model.balance_rate out.",
    )


def _open_teacher(config: RunConfig) -> Saved:
    try:
        return open_model(config.train.teacher, config.to_dict())
    except UserError as error:
        raise UserError(f"train.teacher: {error}") from None


def _strongly_typed(tree: PyTree) -> PyTree:
    """A checkpoint keeps no weak types, and a resumed run must compute as the first did."""
    return jax.tree.map(
        lambda x: jnp.array(x, jax.typeof(x).dtype) if jax.typeof(x).weak_type else x, tree
    )


def _require_arguments(objective: Any, **given: bool) -> None:
    names = [name for name in given if given[name]]
    try:
        inspect.signature(objective, follow_wrapped=False).bind(0, 0, 0, **dict.fromkeys(names))
    except ValueError:  # It has no signature to read.
        return
    except TypeError as error:
        raise UserError(
            f"The objective cannot be called with ({', '.join(['model, batch, key', *names])}): "
            f"{error}. It must take `teacher` when train.teacher is set, and `carry` when it has "
            "a method initial_carry. In other cases these arguments are not passed, so remove "
            "them or give them defaults."
        ) from None
