"""Evaluates what `jax.jit` has traced with NumPy, for the tests that are marked `interpreted`.

XLA takes 10 ms to compile each kernel, so seconds for a tiny model that then runs for milliseconds.
Tracing, differentiation and donation are as ever. A program on several devices or with effects is
still compiled, and so is each single operation that has no rule here.
"""

import contextlib
import functools
import math
import weakref
from unittest import mock

import jax
import numpy as np
from jax._src import core, pjit
from jax._src.interpreters.pxla import batched_device_put
from jax.extend.core import Literal
from jax.sharding import NamedSharding, PartitionSpec, Sharding, make_single_device_sharding
from scipy import special

# A key's two words are held as one element, so that arrays of keys move like any others.
KEY = np.dtype(np.uint64)

compile_and_run = pjit._pjit_call_impl_python
_PREPARED = weakref.WeakKeyDictionary()


class NeedsCompiler(Exception):
    pass


@contextlib.contextmanager
def interpreting():
    with (
        mock.patch.object(pjit, "_pjit_call_impl_python", _run),
        mock.patch("loopjax.training.tuning.search", _first_choice),
    ):
        yield


def _first_choice(learner, batch, choices, budget, measure):
    """The trainer would compile a step only to learn that it fits in memory."""
    return choices[0], 0


def _run(*arguments, **call):
    """Gives the results and no executable, so that JAX asks again at the next call."""
    program = call["jaxpr"]
    committed = [x.sharding for x in arguments if isinstance(x, jax.Array) and x.committed]
    asked = [x for x in (*call["in_shardings"], *call["out_shardings"]) if isinstance(x, Sharding)]
    places = committed + asked
    if not call["ctx_mesh"].empty:
        places.append(NamedSharding(call["ctx_mesh"], PartitionSpec()))
    devices = {device for place in places for device in place.device_set}
    is_fallback = len(program.eqns) == 1 and program.eqns[0].primitive.name not in KNOWN
    is_unusual = jax.config.jax_enable_x64 or not jax.config.jax_threefry_partitionable
    if len(devices) > 1 or program.effects or is_fallback or is_unusual:
        return compile_and_run(*arguments, **call)
    try:
        with np.errstate(all="ignore"):
            results = evaluate(program, *map(_to_numpy, arguments, program.in_avals))
    except NeedsCompiler:
        return compile_and_run(*arguments, **call)

    meshes = [place.mesh for place in places if isinstance(place, NamedSharding)]
    device = devices.pop() if devices else jax.devices()[0]
    usual = make_single_device_sharding(device)
    if meshes:
        usual = NamedSharding(meshes[-1], PartitionSpec())
    placed = [
        _placed(value, aval, wanted if isinstance(wanted, Sharding) else usual, bool(places))
        for value, aval, wanted in zip(
            results, program.out_avals, call["out_shardings"], strict=True
        )
    ]
    for argument, is_donated in zip(arguments, call["donated_invars"], strict=True):
        if is_donated and isinstance(argument, jax.Array):
            argument.delete()
    return placed, None, None, []


def _placed(value, aval, sharding, committed):
    if _dtype(aval) is KEY:
        return jax.device_put(_to_jax(value, aval), sharding if committed else None)
    aval = core.update_aval_with_sharding(aval, sharding)
    return batched_device_put(aval, sharding, [np.array(value)], [*sharding.device_set], committed)


def _dtype(aval):
    if isinstance(aval.dtype, np.dtype) and aval.dtype != jax.dtypes.float0:
        return aval.dtype
    if aval.dtype.name != "key<fry>":
        raise NeedsCompiler
    return KEY


def _to_numpy(value, aval):
    if _dtype(aval) is KEY:
        return _wrap(np.asarray(jax.random.key_data(value)))
    return np.asarray(value, aval.dtype)


def _to_jax(value, aval):
    if _dtype(aval) is KEY:
        return jax.random.wrap_key_data(_unwrap(value).copy(), impl="threefry2x32")
    return value


def evaluate(program, *arguments):
    if program not in _PREPARED:
        _PREPARED[program] = _prepared(program)
    known, inputs, steps, outputs = _PREPARED[program]
    values = known | dict(zip(inputs, arguments, strict=True))
    for function, operands, results in steps:
        found = function(*[values[name] for name in operands])
        for index, (name, dtype, shape) in enumerate(results):
            values[name] = x = np.asarray(found[index] if type(found) is list else found, dtype)
            assert x.shape == shape, function
    return [values[name] for name in outputs]


def _prepared(program):
    """All that is the same each time that a loop's body runs. Variables are named by their ids."""
    jaxpr, constants = getattr(program, "jaxpr", program), getattr(program, "consts", ())
    pairs = zip(jaxpr.constvars, constants, strict=True)
    known = {id(variable): _to_numpy(x, variable.aval) for variable, x in pairs}

    def names(variables):
        known.update({id(x): _to_numpy(x.val, x.aval) for x in variables if isinstance(x, Literal)})
        return list(map(id, variables))

    steps = []
    for equation in jaxpr.eqns:
        results = [(id(x), _dtype(x.aval), x.aval.shape) for x in equation.outvars]
        steps.append((_function(equation), names(equation.invars), results))
    return known, names(jaxpr.invars), steps, names(jaxpr.outvars)


def _function(equation):
    """It gives a list if it has several results."""
    name = equation.primitive.name
    if name in RULES:
        return functools.partial(RULES[name], **equation.params)
    return ELEMENTWISE.get(name) or functools.partial(_compiled, equation)


def _compiled(equation, *operands):
    operands = [_to_jax(x, name.aval) for x, name in zip(operands, equation.invars, strict=True)]
    result = equation.primitive.bind(*operands, **equation.params)
    results = result if equation.primitive.multiple_results else [result]
    return [_to_numpy(x, name.aval) for x, name in zip(results, equation.outvars, strict=True)]


# Calls and loops


def _call(*operands, jaxpr=None, call_jaxpr=None, **_):
    return evaluate(jaxpr or call_jaxpr, *operands)


def _cond(index, *operands, branches, branches_platforms=None):
    if branches_platforms:
        raise NeedsCompiler
    return evaluate(branches[index], *operands)


def _while(*operands, cond_jaxpr, cond_nconsts, body_jaxpr, body_nconsts):
    constants, carry = cond_nconsts + body_nconsts, list(operands[cond_nconsts + body_nconsts :])
    while (going := evaluate(cond_jaxpr, *operands[:cond_nconsts], *carry)[0]).any():
        after = evaluate(body_jaxpr, *operands[cond_nconsts:constants], *carry)
        if going.ndim:  # Under vmap, a row that has finished waits for the others.
            after = [np.where(going.T, x.T, old.T).T for x, old in zip(after, carry, strict=True)]
        carry = after
    return carry


def _scan(*operands, jaxpr, length, reverse, **params):
    if "ft_in" in params:  # Later versions of JAX give the groups, and earlier ones their sizes.
        constants, carry, xs = map(list, params["ft_in"].update(operands).unpack())
    else:
        first, end = params["num_consts"], params["num_consts"] + params["num_carry"]
        constants, carry, xs = operands[:first], operands[first:end], operands[end:]
    ys = [np.empty((length, *y.shape), _dtype(y)) for y in jaxpr.out_avals[len(carry) :]]
    for index in reversed(range(length)) if reverse else range(length):
        results = evaluate(jaxpr, *constants, *carry, *(x[index, ...] for x in xs))
        carry = results[: len(carry)]
        for stacked, y in zip(ys, results[len(carry) :], strict=True):
            stacked[index] = y
    return [*carry, *ys]


# Arrays


def _wide(x):
    """XLA sums bfloat16 as float32."""
    return x.astype(np.float32) if x.itemsize == 2 and x.dtype.kind not in "iu" else x


def _dot_general(left, right, *, dimension_numbers, **_):
    (left_summed, right_summed), (left_batch, right_batch) = dimension_numbers

    def matrices(x, batch, summed):
        free = [axis for axis in range(x.ndim) if axis not in (*batch, *summed)]
        shapes = [[x.shape[axis] for axis in axes] for axes in (batch, free, summed)]
        moved = _wide(x).transpose(*batch, *free, *summed)
        return moved.reshape([math.prod(shape) for shape in shapes]), shapes

    left, (batch, rows, _) = matrices(left, left_batch, left_summed)
    right, (_, columns, _) = matrices(right, right_batch, right_summed)
    return (left @ right.swapaxes(1, 2)).reshape(batch + rows + columns)


def _broadcast_in_dim(x, *, shape, broadcast_dimensions, **_):
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    result = np.empty(shape, x.dtype)
    result[...] = x.reshape([sizes.get(axis, 1) for axis in range(len(shape))])
    return result


def _select_n(which, first, *others):
    for index, other in enumerate(others, 1):
        first = np.where(which == index, other, first)
    return first


def _convert(x, *, new_dtype, **_):
    if x.dtype.kind == "f" and new_dtype.kind in "iu":  # XLA saturates.
        x = np.clip(
            np.nan_to_num(x.astype(float)), np.iinfo(new_dtype).min, np.iinfo(new_dtype).max
        )
    return x.astype(new_dtype)


def _slice(x, *, start_indices, limit_indices, strides):
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _window(x, starts, sizes):
    """XLA moves a window that would stick out."""
    ends = zip(starts, sizes, x.shape, strict=True)
    starts = [min(max(int(start), 0), whole - size) for start, size, whole in ends]
    return tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))


def _dynamic_update_slice(x, update, *starts):
    result = x.copy()
    result[_window(x, starts, update.shape)] = update
    return result


def _indexed(shape, indices, part_shape, numbers):
    """Where in an array each element of a gathered or scattered part lies, and whether inside."""
    window_axes, collapsed, started, batched, batched_indices = numbers
    grid = np.indices(part_shape, sparse=True)
    index_axes = [axis for axis in range(len(part_shape)) if axis not in window_axes]
    spanned = [axis for axis in range(len(shape)) if axis not in (*collapsed, *batched)]
    where, sizes, inside = [0] * len(shape), [1] * len(shape), True
    for axis, own in zip(spanned, window_axes, strict=True):
        where[axis], sizes[axis] = grid[own], part_shape[own]
    for axis, own in zip(batched, batched_indices, strict=True):
        where[axis] = grid[index_axes[own]]
    for column, axis in enumerate(started):
        start = np.expand_dims(indices[..., column].astype(int), window_axes)
        moved = np.clip(start, 0, shape[axis] - sizes[axis])
        where[axis], inside = where[axis] + moved, inside & (moved == start)
    flat = np.ravel_multi_index(where, shape) if shape else 0
    return np.broadcast_to(flat, part_shape), np.broadcast_to(inside, part_shape)


def _gather(x, indices, *, dimension_numbers, slice_sizes, mode, fill_value, **_):
    window_axes, collapsed, _, batched, _ = dimension_numbers
    sizes = [size for axis, size in enumerate(slice_sizes) if axis not in (*collapsed, *batched)]
    shape = list(indices.shape[:-1])
    for axis, size in zip(window_axes, sizes, strict=True):
        shape.insert(axis, size)
    where, inside = _indexed(x.shape, indices, shape, dimension_numbers)
    if mode.name != "FILL_OR_DROP" or inside.all():
        return x.ravel()[where]
    return np.where(inside, x.ravel()[where], fill_value)


def _scatter(combine, x, indices, updates, *, dimension_numbers, mode, **_):
    where, inside = _indexed(x.shape, indices, updates.shape, dimension_numbers)
    result, kept = x.flatten(), inside | (mode.name == "CLIP")
    combine(result, where[kept], updates[kept])
    return result.reshape(x.shape)


def _pad(x, value, *, padding_config):
    for axis, (low, high, between) in enumerate(padding_config):
        size = x.shape[axis]
        places = low + (between + 1) * np.arange(size)
        length = low + size + between * max(size - 1, 0) + high
        kept = (places >= 0) & (places < length)  # Negative padding cuts.
        padded = np.full((*x.shape[:axis], length, *x.shape[axis + 1 :]), value)
        padded.swapaxes(0, axis)[places[kept]] = x.swapaxes(0, axis)[kept]
        x = padded
    return x


def _reduce_precision(x, *, exponent_bits, mantissa_bits):
    kind = jax.numpy.finfo(x.dtype)
    if exponent_bits < kind.nexp or mantissa_bits < kind.nmant:
        raise NeedsCompiler
    return x


def _shift_right_logical(x, bits):
    unsigned = f"u{x.dtype.itemsize}"
    return (x.view(unsigned) >> bits.view(unsigned)).view(x.dtype)


def _cumsum(x, *, axis, reverse):
    return np.flip(np.flip(x, axis).cumsum(axis), axis) if reverse else x.cumsum(axis)


# Random numbers, bit for bit those of JAX


def _wrap(words, **_):
    return np.ascontiguousarray(words).view(KEY)[..., 0]


def _unwrap(keys):
    return np.ascontiguousarray(keys[..., None]).view(np.uint32)


def _threefry(keys, counts):
    """The two words of Threefry-2x32 (Salmon et al., 2011) for the counters (0, `counts`)."""
    first, second = np.moveaxis(_unwrap(keys), -1, 0)
    schedule = first, second, first ^ second ^ np.uint32(0x1BD11BDA)
    a, b = first, counts + second
    for turn in range(1, 6):
        for bits in (13, 15, 26, 6) if turn % 2 else (17, 29, 16, 24):
            a = a + b
            b = a ^ (b << bits | b >> (32 - bits))
        a, b = a + schedule[turn % 3], b + schedule[(turn + 1) % 3] + turn
    return a, b


def _counted(keys, shape):
    counts = np.arange(math.prod(shape), dtype=np.uint32).reshape(shape)
    return _threefry(keys.reshape(keys.shape + (1,) * len(shape)), counts)


def _random_bits(keys, *, bit_width, shape, num_streams=1, **_):
    if bit_width > 32 or num_streams > 1:
        raise NeedsCompiler
    return np.bitwise_xor(*_counted(keys, shape)).astype(f"uint{bit_width}")


def _keys(*words):
    return _wrap(np.stack(words, -1).astype(np.uint32))


def _empty(*, shape, dtype, **_):
    """An accelerator's holds anything, so whatever reads it unwritten must fail."""
    if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        return np.zeros(shape, KEY)
    return np.full(shape, np.nan if jax.dtypes.issubdtype(dtype, np.floating) else 1, dtype)


def _same(x, **_):
    return x


ELEMENTWISE = {
    **{name: getattr(np, name) for name in ("abs", "add", "ceil", "cos", "exp", "expm1", "floor")},
    **{name: getattr(np, name) for name in ("log", "log1p", "sign", "sin", "sqrt", "square")},
    **{name: getattr(np, f"bitwise_{name}") for name in ("and", "not", "or", "xor")},
    "add_any": np.add,
    "atan2": np.arctan2,
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "div": np.divide,  # The cast of whole numbers then rounds toward zero, as XLA does.
    "eq": np.equal,
    "erf": lambda x: special.erf(_wide(x)),
    "erf_inv": lambda x: special.erfinv(_wide(x)),
    "erfc": lambda x: special.erfc(_wide(x)),
    "ge": np.greater_equal,
    "gt": np.greater,
    "is_finite": np.isfinite,
    "le": np.less_equal,
    "logistic": lambda x: special.expit(_wide(x)),
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "ne": np.not_equal,
    "neg": np.negative,
    "nextafter": np.nextafter,
    "pow": np.power,
    "rem": np.fmod,
    "rsqrt": lambda x: 1 / np.sqrt(_wide(x)),
    "select_n": _select_n,
    "shift_right_logical": _shift_right_logical,
    "sub": np.subtract,
    "tanh": np.tanh,
}
RULES = {
    **dict.fromkeys(("jit", "closed_call", "remat2", "custom_jvp_call", "custom_vjp_call"), _call),
    **dict.fromkeys(("copy", "name", "sharding_constraint", "stop_gradient"), _same),
    "argmax": lambda x, *, axes, **_: x.argmax(*axes),
    "bitcast_convert_type": lambda x, *, new_dtype: x[..., None].view(new_dtype)[..., 0],
    "broadcast_in_dim": _broadcast_in_dim,
    "concatenate": lambda *parts, dimension: np.concatenate(parts, dimension),
    "cond": _cond,
    "convert_element_type": _convert,
    "cumsum": _cumsum,
    "dot_general": _dot_general,
    "dynamic_slice": lambda x, *starts, slice_sizes: x[_window(x, starts, slice_sizes)],
    "dynamic_update_slice": _dynamic_update_slice,
    "empty": _empty,
    "gather": _gather,
    "integer_pow": lambda x, *, y: x**y,
    "iota": lambda *, shape, dimension, **_: np.indices(shape)[dimension],
    "optimization_barrier": lambda *operands: list(operands),
    "pad": _pad,
    "random_bits": _random_bits,
    "random_fold_in": lambda keys, data: _keys(*_threefry(keys, data.astype(np.uint32))),
    "random_seed": lambda seeds, **_: _keys(0 * seeds, seeds),
    "random_split": lambda keys, *, shape, **_: _keys(*_counted(keys, shape)),
    "random_unwrap": _unwrap,
    "random_wrap": _wrap,
    "reduce_and": lambda x, *, axes, **_: np.bitwise_and.reduce(x, tuple(axes)),
    "reduce_max": lambda x, *, axes, **_: x.max(tuple(axes)),
    "reduce_min": lambda x, *, axes, **_: x.min(tuple(axes)),
    "reduce_or": lambda x, *, axes, **_: np.bitwise_or.reduce(x, tuple(axes)),
    "reduce_precision": _reduce_precision,
    "reduce_sum": lambda x, *, axes, **_: _wide(x).sum(tuple(axes)),
    "reshape": lambda x, *, new_sizes, dimensions, **_: (
        x if dimensions is None else x.transpose(dimensions)
    ).reshape(new_sizes),
    "rev": lambda x, *, dimensions: np.flip(x, dimensions),
    "scan": _scan,
    "scatter": functools.partial(_scatter, np.put),
    "scatter-add": functools.partial(_scatter, np.add.at),
    "slice": _slice,
    "split": lambda x, *, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "squeeze": lambda x, *, dimensions: x.squeeze(dimensions),
    "stack": lambda *parts, axis: np.stack(parts, axis),
    "tile": lambda x, *, reps: np.tile(x, reps),
    "transpose": lambda x, *, permutation: x.transpose(permutation),
    "unstack": lambda x, *, axis: list(np.moveaxis(x, axis, 0)),
    "while": _while,
}
KNOWN = ELEMENTWISE.keys() | RULES.keys()
