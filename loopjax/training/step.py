"""The compiled training step, and the sharded state that it updates."""

import functools
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Int, PRNGKeyArray

from loopjax.config.run import RunConfig
from loopjax.errors import require
from loopjax.model.network import Batch, Network
from loopjax.model.parameters import Parameters, named_parameters, with_parameters
from loopjax.parallel.sharding import Gradient, gather_once, parameter_shardings
from loopjax.recurrence.plan import Count
from loopjax.training import optimizer
from loopjax.training.depth import draw_plan
from loopjax.training.objectives import make_objective
from loopjax.training.objectives.terms import Terms
from loopjax.training.reuse import with_stops

INIT_STREAM, STEP_STREAM = 0, 1


class TrainState(NamedTuple):
    step: Int[Array, ""]
    parameters: Parameters
    moments: optimizer.Moments


def step_keys(seed: Count, step: Count) -> PRNGKeyArray:
    """A step's three keys: for its depth, for its rows, and for its objective."""
    stream = jax.random.fold_in(jax.random.key(seed), STEP_STREAM)
    return jax.random.split(jax.random.fold_in(stream, step), 3)


class Learner:
    """Everything that is compiled for one config on one mesh. Call it under `jax.set_mesh`."""

    def __init__(self, config: RunConfig, mesh: Mesh) -> None:
        self.config, self.mesh = config, mesh
        self.objective = make_objective(config.objective)
        self.skeleton: Network = jax.eval_shape(lambda: config.make_network(nnx.Rngs(0)))
        shapes = named_parameters(self.skeleton)
        self.trained = optimizer.trained_names(config.optimizer, shapes)

        abstract = jax.eval_shape(self._state_from, shapes)
        replicated = NamedSharding(mesh, PartitionSpec())
        self.shardings = TrainState(
            replicated,  # type: ignore[arg-type]
            parameter_shardings(shapes, mesh),  # type: ignore[arg-type]
            {name: parameter_shardings(part, mesh) for name, part in abstract.moments.items()},  # type: ignore[misc]
        )
        self.abstract_state: TrainState = jax.tree.map(
            lambda x, layout: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=layout),
            abstract,
            self.shardings,
        )
        self.step = jax.jit(
            self._step, donate_argnums=0, out_shardings=(self.shardings, replicated)
        )

    def first_state(self, parameters: Parameters | None = None) -> TrainState:
        """State born sharded, from the seed or from given parameters, which it consumes."""
        if parameters is None:
            parameters = self.drawn(self.shardings.parameters)
        return jax.jit(self._state_from, donate_argnums=0, out_shardings=self.shardings)(parameters)

    def network(self, parameters: Parameters) -> Network:
        return with_parameters(self.skeleton, parameters)

    def drawn(self, names: Collection[str]) -> Parameters:
        """The first values of these parameters, from the seed."""

        def draw(seed: Int[Array, ""]) -> Parameters:
            key = jax.random.fold_in(jax.random.key(seed), INIT_STREAM)
            every = named_parameters(self.config.make_network(nnx.Rngs(key)))
            return {name: every[name] for name in names}

        layouts = {name: self.shardings.parameters[name] for name in names}
        return jax.jit(draw, out_shardings=layouts)(self.config.seed) if names else {}

    def _state_from(self, parameters: Parameters) -> TrainState:
        trained = {name: parameters[name] for name in self.trained}
        moments = optimizer.zero_moments(self.config.optimizer, trained)
        return TrainState(jnp.zeros((), jnp.int32), parameters, moments)

    def _step(
        self, state: TrainState, batch: Batch, seed: Int[Array, ""]
    ) -> tuple[TrainState, Terms]:
        import optax

        config = self.config
        plan_key, rows_key, shared_key = step_keys(seed, state.step)
        plan, clipped = draw_plan(config.depth, self.skeleton.loops, plan_key, batch.get("loops"))
        rows = {name: value for name, value in batch.items() if value.ndim}
        scalars = {name: value for name, value in batch.items() if not value.ndim}
        # A key for each example makes noise independent of the mesh and of the micro-batches.
        rows["keys"] = jax.random.key_data(jax.random.split(rows_key, config.train.batch_size))

        gradient: Gradient = self._summed_gradient
        if config.mesh.gather_once and self.mesh.shape["data"] * self.mesh.shape["fsdp"] > 1:
            gradient = gather_once(gradient, self.trained, self.mesh)
        shared = {**scalars, "plan": plan}, shared_key, state.step
        sums, terms = gradient(state.parameters, rows, shared)
        weight = terms["loss"][1]
        gradients = jax.tree.map(lambda total: total / jnp.where(weight > 0, weight, 1), sums)

        rate = optimizer.learning_rate(config.optimizer, state.step, config.train.steps)
        trained = {name: state.parameters[name] for name in self.trained}
        trained, moments = optimizer.update(
            config.optimizer, trained, gradients, state.moments, state.step, rate
        )
        gauges = {
            "learning_rate": rate,
            "gradient_norm": optax.tree.norm(gradients),
            "parameter_norm": optax.tree.norm(trained),
            "loops": plan.loops,
        }
        if config.depth.kind == "poisson":
            gauges["depth_clipped"] = clipped
        terms |= {name: (jnp.float32(value), jnp.float32(1)) for name, value in gauges.items()}
        return TrainState(state.step + 1, state.parameters | trained, moments), terms

    def _summed_gradient(
        self, parameters: Parameters, rows: Batch, shared: tuple[Batch, PRNGKeyArray, Array]
    ) -> tuple[Parameters, Terms]:
        """The gradient of the summed loss, and the objective's terms, over all micro-batches."""

        def loss(trained: Parameters, rows: Batch) -> tuple[Array, Terms]:
            batch: Batch = {**rows, **shared[0], "keys": jax.random.wrap_key_data(rows["keys"])}
            model = self.network(parameters | trained)
            batch = with_stops(self.config.reuse, model, batch, shared[2])
            terms = self.objective(model, batch, shared[1])
            require(
                isinstance(terms, dict)
                and "loss" in terms
                and all(isinstance(term, tuple) and len(term) == 2 for term in terms.values()),
                "An objective must return {'loss': (sum, weight), ...}.",
            )
            terms = jax.tree.map(jnp.float32, terms)
            return terms["loss"][0], terms

        trained = {name: parameters[name] for name in self.trained}
        gradient = functools.partial(jax.grad(loss, has_aux=True), trained)
        count = self.config.train.micro_batches
        if count == 1:
            return gradient(rows)

        def accumulate(total: Any, part: Batch) -> tuple[Any, None]:
            return jax.tree.map(jnp.add, total, gradient(part)), None

        # Taking every count-th row leaves each device's rows on that device.
        parts = jax.tree.map(lambda x: x.reshape(-1, count, *x.shape[1:]).swapaxes(0, 1), rows)
        shapes = jax.eval_shape(gradient, jax.tree.map(lambda x: x[0], parts))
        return jax.lax.scan(accumulate, jax.tree.map(jnp.zeros_like, shapes), parts)[0]
