"""Vectors of numbers for kernels, which LLVM turns into whatever SIMD the processor has.

`lanes` and `quads` view an array as one of vectors. Arithmetic, `max` and `min` then work lane by
lane, and a plain number stands for itself in every lane, in the vector's precision. Every lane runs
the same instructions, so a row's result never depends on its place in a batch. LLVM's own
vectoriser promises neither that nor anything for loops as short as three classes.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typeconv import Conversion
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, lower_cast, models, register_model
from numba.np.arrayobj import populate_array

from streamnb.jit import helper, inlined

Lanes = Any
QUAD = 4


class _Vector(types.Type):  # type: ignore[misc]
    def __init__(self, element: Any, width: int) -> None:
        self.element, self.width = element, width
        super().__init__(f"{element}x{width}")

    def can_convert_from(self, _: Any, other: Any) -> Any:
        return Conversion.safe if isinstance(other, types.Number) else None

    def unify(self, _: Any, other: Any) -> Any:
        return self if isinstance(other, types.Number) else None


@register_model(_Vector)
class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: _Vector) -> None:
        element = manager.lookup(kind.element).get_value_type()
        super().__init__(manager, kind, ir.VectorType(element, kind.width))


@lower_cast(types.Number, _Vector)  # type: ignore[untyped-decorator]
def _broadcast(context: Any, builder: Any, source: Any, kind: _Vector, value: Any) -> Any:
    empty, zero = context.get_value_type(kind)(ir.Undefined), cgutils.int32_t(0)
    first = builder.insert_element(empty, context.cast(builder, value, source, kind.element), zero)
    return builder.shuffle_vector(first, empty, ir.VectorType(zero.type, kind.width)(None))


def _view(array: Any, width: int, ndim: int) -> tuple[Any, Any]:
    assert array.layout == "C"
    kind = types.Array(_Vector(array.dtype, width), ndim, "C", aligned=False)

    def build(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        old = context.make_array(array)(context, builder, arguments[0])
        new, size = context.make_array(kind)(context, builder), old.itemsize.type(width)
        shape, strides = (cgutils.unpack_tuple(builder, each) for each in (old.shape, old.strides))
        shape[-1], strides[-1] = builder.udiv(shape[-1], size), builder.mul(strides[-1], size)
        data = builder.bitcast(old.data, new.data.type)
        populate_array(new, data, shape[:ndim], strides[:ndim], strides[-1], None)
        return new._getvalue()

    return kind, build


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def lanes(_: Any, array: Any, width: Any) -> Any:
    """The array without its last axis, which is `width` long. It must outlive the view."""
    kind, build = _view(array, width.literal_value, array.ndim - 1)
    return kind(array, width), build


@intrinsic  # type: ignore[untyped-decorator]
def quads(_: Any, array: Any) -> Any:
    """The array with its last axis in fours, which `padded` allows. It must outlive the view."""
    kind, build = _view(array, QUAD, array.ndim)
    return kind(array), build


@intrinsic  # type: ignore[untyped-decorator]
def either(_: Any, condition: Any, then: Any, otherwise: Any) -> Any:
    """One of two numbers of one type, with no branch. LLVM would make one, and mispredict it."""

    def build(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        chosen = builder.select(*arguments)
        chosen.set_metadata("unpredictable", builder.module.add_metadata([]))
        return chosen

    return then(types.boolean, then, then), build


def padded(count: int) -> int:
    return -(-count // QUAD) * QUAD


def _define(function: Any, build: Callable[..., Any], result: Any = lambda kind: kind) -> Any:
    """Let kernels call `function` on vectors of one type, and numbers. LLVM's `build` does it."""

    class Typing(AbstractTemplate):  # type: ignore[misc]
        key = function

        def generic(self, arguments: Any, _: Any) -> Any:
            kinds = {each for each in arguments if not isinstance(each, types.Number)}
            if len(kinds) != 1 or not isinstance(kind := kinds.pop(), _Vector):
                return None
            return result(kind)(*[kind] * len(arguments))

    infer_global(function, types.Function(Typing))
    lower_builtin(function, _Vector, types.VarArg(_Vector))(lambda _, b, __, of: build(b, *of))
    return function


def _arithmetic(name: str) -> Callable[..., Any]:
    def build(builder: Any, a: Any, b: Any) -> Any:
        if isinstance(a.type.element, ir.IntType):
            return getattr(builder, name)(a, b)
        return getattr(builder, f"f{name}")(a, b, flags=["contract"])

    return build


def _if_below(builder: Any, value: Any, limit: Any, then: Any, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", value, limit), then, otherwise)


def _root(builder: Any, value: Any) -> Any:
    name = f"llvm.sqrt.v{value.type.count}{value.type.element.intrinsic_name}"
    kind = ir.FunctionType(value.type, [value.type])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), [value])


def _widened(builder: Any, value: Any) -> Any:
    return builder.fpext(value, ir.VectorType(ir.DoubleType(), value.type.count))


def _across_quad(combine: Callable[..., Any]) -> Callable[..., Any]:
    def build(builder: Any, value: Any) -> Any:
        for order in ([2, 3, 0, 1], [1, 0, 3, 2]):
            swap = ir.VectorType(cgutils.int32_t, QUAD)(order)
            value = combine(builder, value, builder.shuffle_vector(value, value, swap))
        return builder.extract_element(value, cgutils.int32_t(0))

    return build


def _log(builder: Any, value: Any) -> Any:
    """For a positive 2^e · m with m near 1, e · log 2 plus the series of 2 atanh((m-1) / (m+1))."""
    kind, is_single = value.type, isinstance(value.type.element, ir.FloatType)
    whole = ir.VectorType(ir.IntType(32 if is_single else 64), kind.count)
    places, bits = whole(23 if is_single else 52), builder.bitcast(value, whole)
    exponent = builder.ashr(builder.sub(bits, builder.bitcast(kind(0.5**0.5), whole)), places)
    m = builder.bitcast(builder.sub(bits, builder.shl(exponent, places)), kind)
    s = builder.fdiv(builder.fsub(m, kind(1.0)), builder.fadd(m, kind(1.0)))
    series = kind(0.0)
    for power in range(7 if is_single else 17, 0, -2):
        series = _add(builder, _mul(builder, series, _mul(builder, s, s)), kind(2 / power))
    octaves = _mul(builder, builder.sitofp(exponent, kind), kind(math.log(2.0)))
    return _add(builder, octaves, _mul(builder, s, series))


def _max(builder: Any, a: Any, b: Any) -> Any:
    return _if_below(builder, b, a, a, b)


_add, _mul = _arithmetic("add"), _arithmetic("mul")
for _name in ("add", "sub", "mul", "truediv"):
    for _prefix in ("", "i"):
        _define(getattr(operator, _prefix + _name), _arithmetic(_name.removeprefix("true")))
# If either argument is NaN, these two give the second.
_define(max, _max)
_define(min, lambda builder, a, b: _if_below(builder, a, b, a, b))
_define(math.sqrt, _root)
_define(math.log, _log)
# By lane, `then` if `value < limit`, which NaN never is.
if_below = _define(lambda value, limit, then, otherwise: None, _if_below)
in_double = _define(lambda value: None, _widened, lambda kind: _Vector(types.float64, kind.width))
quad_sum = _define(lambda quad: None, _across_quad(_add), lambda kind: kind.element)
quad_max = _define(lambda quad: None, _across_quad(_max), lambda kind: kind.element)


@partial(helper, forceinline=True, fastmath={"contract"})
def exp(x: Lanes, squarings: int) -> Lanes:
    """Of doubles from -2^squarings / 6 to 0, by a series, since libm has no vector form."""
    t = x * (1.0 / (1 << squarings))
    e = 1 / 24 + t * (1 / 120 + t * (1 / 720 + t * (1 / 5040)))
    e = 1.0 + t * (1.0 + t * (1 / 2 + t * (1 / 6 + t * e)))
    for _ in range(squarings):
        e *= e
    return e


@inlined
def softmax(logits: Lanes, out: Lanes) -> None:
    """Both are quads of doubles, and may be the same. A padding lane has the logit -inf."""
    top, total = logits[0], 0.0
    for quad in range(1, len(logits)):
        top = max(top, logits[quad])
    largest = quad_max(top)
    for quad in range(len(logits)):
        gap = logits[quad] - largest
        out[quad] = if_below(gap, -700.0, 0.0, exp(gap, 12))
        total += out[quad]
    scale = 1.0 / quad_sum(total)
    for quad in range(len(logits)):
        out[quad] *= scale
