"""`Lanes`: 32 floats that compiled code treats as one number.

Kernels read like scalar code for one row, and run on 32 rows at a time. The type is LLVM's
portable vector, which becomes AVX-512, AVX2 or NEON, so nothing rests on the auto-vectoriser.
Scalars that meet lanes take their float type: a literal never promotes float32 to float64.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic as _numba_intrinsic
from numba.extending import lower_builtin, models, register_model, type_callable

WIDTH = 32

Lanes: TypeAlias = Any  # a value of `LanesType`, for annotations
intrinsic: Callable[[Callable[..., Any]], Any] = _numba_intrinsic
I32 = ir.IntType(32)


class LanesType(types.Type):  # type: ignore[misc]
    """Numba's type for WIDTH floats, or for the outcome of comparing them."""

    def __init__(self, dtype: Any, width: int = WIDTH) -> None:
        self.dtype = dtype
        self.width = width
        super().__init__(f"Lanes({dtype}, {width})")


@register_model(LanesType)
class _LanesModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, lanes: LanesType) -> None:
        element = manager.lookup(lanes.dtype).get_value_type()
        super().__init__(manager, lanes, ir.VectorType(element, lanes.width))


def _broadcast(builder: Any, scalar: Any, width: int = WIDTH) -> Any:
    empty = ir.Constant(ir.VectorType(scalar.type, width), None)
    first = builder.insert_element(empty, scalar, I32(0))
    return builder.shuffle_vector(first, empty, ir.Constant(ir.VectorType(I32, width), None))


def _common_type(*operands: Any) -> LanesType | None:
    found = {x for x in operands if isinstance(x, LanesType) and x.dtype != types.boolean}
    return found.pop() if len(found) == 1 else None


def _widen(context: Any, builder: Any, operands: Any, values: Any) -> list[Any]:
    """Turn the scalars among these values into lanes."""
    lanes: Any = _common_type(*operands)
    return [
        value
        if isinstance(operand, LanesType)
        else _broadcast(builder, context.cast(builder, value, operand, lanes.dtype), lanes.width)
        for operand, value in zip(operands, values, strict=True)
    ]


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Emit a call of one of LLVM's own functions."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def suffix(vector: Any) -> str:
    """Return how those functions' names spell a vector type."""
    return f"v{vector.count}{vector.element.intrinsic_name}"


def _define_operator(function: Any, emit: Callable[..., Any], compares: bool = False) -> None:
    def typer(left: Any, right: Any) -> Any:
        lanes = _common_type(left, right)
        return LanesType(types.boolean, lanes.width) if lanes and compares else lanes

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit(builder, *_widen(context, builder, signature.args, values))

    type_callable(function)(lambda context: typer)
    for operands in (LanesType, LanesType), (LanesType, types.Number), (types.Number, LanesType):
        lower_builtin(function, *operands)(lower)


def _arithmetic(instruction: str) -> Callable[..., Any]:
    return lambda builder, a, b: getattr(builder, instruction)(a, b, flags=("contract",))


for _name, _instruction in ("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv"):
    _define_operator(getattr(operator, _name), _arithmetic(_instruction))
    _define_operator(getattr(operator, f"i{_name}"), _arithmetic(_instruction))
_define_operator(operator.lt, lambda builder, a, b: builder.fcmp_ordered("<", a, b), True)
_define_operator(operator.gt, lambda builder, a, b: builder.fcmp_ordered(">", a, b), True)
_define_operator(operator.eq, lambda builder, a, b: builder.fcmp_ordered("==", a, b), True)


def _define_unary(function: Any, emit: Callable[[Any, Any], Any]) -> None:
    type_callable(function)(lambda context: lambda x: _common_type(x))
    lower_builtin(function, LanesType)(lambda _, builder, __, values: emit(builder, *values))


def _llvm(name: str) -> Callable[[Any, Any], Any]:
    return lambda builder, x: call(builder, f"llvm.{name}.{suffix(x.type)}", x.type, x)


_define_unary(operator.neg, lambda builder, x: builder.fneg(x))
_define_unary(abs, _llvm("fabs"))
_define_unary(round, _llvm("rint"))


@intrinsic
def sqrt(_: Any, x: Any) -> Any:
    """Return the square root."""
    return x(x), lambda context, builder, signature, values: _llvm("sqrt")(builder, *values)


@intrinsic
def splat(_: Any, scalar: Any) -> Any:
    """Return a float in every lane."""
    return LanesType(scalar)(scalar), lambda _, builder, __, values: _broadcast(builder, *values)


@intrinsic
def filled(_: Any, like: Any, scalar: Any) -> Any:
    """Return a number in lanes of another's type."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _widen(context, builder, signature.args, values)[1]

    return like(like, scalar), emit


@intrinsic
def where(_: Any, mask: Any, yes: Any, no: Any) -> Any:
    """Choose lane by lane. One of the two choices may be a scalar."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.select(*_widen(context, builder, signature.args, values))

    lanes: Any = _common_type(yes, no)
    return lanes(mask, yes, no), emit


@intrinsic
def every(_: Any, mask: Any) -> Any:
    """Return whether a comparison holds in all lanes."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        bits = ir.IntType(mask.width)
        return builder.icmp_unsigned("==", builder.bitcast(values[0], bits), bits(-1))

    return types.boolean(mask), emit


def _fold(builder: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    size = vector.type.count
    while size := size // 2:
        halves = (ir.VectorType(I32, size)(list(range(i, i + size))) for i in (0, size))
        vector = combine(*(builder.shuffle_vector(vector, vector, half) for half in halves))
    return builder.extract_element(vector, I32(0))


@intrinsic
def total(_: Any, x: Any) -> Any:
    """Return the sum of the lanes, in a fixed order."""
    return x.dtype(x), lambda _, builder, __, values: _fold(builder, values[0], builder.fadd)


@intrinsic
def smallest(_: Any, x: Any) -> Any:
    """Return the least of the lanes."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def lesser(a: Any, b: Any) -> Any:
            return builder.select(builder.fcmp_ordered("<", a, b), a, b)

        return _fold(builder, values[0], lesser)

    return x.dtype(x), emit


def first_lanes(builder: Any, count: Any, width: int) -> Any:
    """Emit the mask of the first `count` lanes."""
    steps = ir.VectorType(I32, width)(list(range(width)))
    return builder.icmp_signed("<", steps, _broadcast(builder, builder.trunc(count, I32), width))


@intrinsic
def leading(_: Any, count: Any, x: Any, rest: Any) -> Any:
    """Return x in the first `count` lanes, and `rest` in the others."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        choices = _widen(context, builder, signature.args[1:], values[1:])
        return builder.select(first_lanes(builder, values[0], x.width), *choices)

    return x(types.intp, x, rest), emit


def _float_format(lanes: LanesType) -> tuple[Any, int, int]:
    """Return the integer vector of the same size, the mantissa's bits, and the exponent's bias."""
    bits = lanes.dtype.bitwidth
    return (ir.VectorType(ir.IntType(bits), lanes.width), *{32: (23, 127), 64: (52, 1023)}[bits])


@intrinsic
def power_of_two(_: Any, n: Any) -> Any:
    """Return 2 ** n for whole n within the range of normal floats."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        integers, mantissa, bias = _float_format(n)
        vector = values[0].type
        # Adding 2 ** mantissa leaves the whole number in the low bits, with no conversion.
        biased = builder.fadd(values[0], vector(2.0**mantissa + bias))
        shifted = builder.shl(builder.bitcast(biased, integers), integers(mantissa))
        return builder.bitcast(shifted, vector)

    return n(n), emit


@intrinsic
def exponent(_: Any, x: Any) -> Any:
    """Return floor(log2(x)) for positive normal x."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        integers, mantissa, bias = _float_format(x)
        field = builder.lshr(builder.bitcast(values[0], integers), integers(mantissa))
        vector = values[0].type
        words = ir.VectorType(I32, x.width)
        field = field if integers == words else builder.trunc(field, words)
        return builder.fsub(builder.sitofp(field, vector), vector(float(bias)))

    return x(x), emit
