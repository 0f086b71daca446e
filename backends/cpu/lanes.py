"""`Lanes`: 32 floats that compiled code treats as one number.

Kernels read like scalar code for one row, and run on 32 rows at a time. The type is LLVM's
portable vector, which becomes AVX-512, AVX2 or NEON, so nothing rests on the auto-vectoriser.
Scalars that meet lanes take their float type: a literal never promotes float32 to float64.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic as _numba_intrinsic
from numba.extending import lower_builtin, models, register_model, type_callable

WIDTH = 32
# Narrow lanes fill two vector registers, or four of NEON's. Numba's cache follows these features.
_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
NARROW_BYTES = 128 if "+avx512f" in _FEATURES.split(",") else 64

Lanes: TypeAlias = Any  # a value of `LanesType`, for annotations
_intrinsic: Callable[[Callable[..., Any]], Any] = _numba_intrinsic
_I32 = ir.IntType(32)


class LanesType(types.Type):  # type: ignore[misc]
    """Numba's type for WIDTH floats, or for the outcome of comparing them."""

    def __init__(self, dtype: Any, width: int = WIDTH) -> None:
        self.dtype, self.width = dtype, width
        super().__init__(f"Lanes({dtype}, {width})")


@register_model(LanesType)
class _LanesModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, lanes: LanesType) -> None:
        element = manager.lookup(lanes.dtype).get_value_type()
        super().__init__(manager, lanes, ir.VectorType(element, lanes.width))


def _narrow(dtype: Any) -> LanesType:
    return LanesType(dtype, 8 * NARROW_BYTES // dtype.bitwidth)


def _broadcast(builder: Any, scalar: Any, width: int = WIDTH) -> Any:
    empty = ir.Constant(ir.VectorType(scalar.type, width), None)
    first = builder.insert_element(empty, scalar, _I32(0))
    return builder.shuffle_vector(first, empty, ir.Constant(ir.VectorType(_I32, width), None))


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


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _suffix(vector: Any) -> str:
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
    return lambda builder, x: _call(builder, f"llvm.{name}.{_suffix(x.type)}", x.type, x)


_define_unary(operator.neg, lambda builder, x: builder.fneg(x))
_define_unary(abs, _llvm("fabs"))
_define_unary(round, _llvm("rint"))


@_intrinsic
def sqrt(_: Any, x: Any) -> Any:
    """Return the square root."""
    return x(x), lambda context, builder, signature, values: _llvm("sqrt")(builder, *values)


@_intrinsic
def splat(_: Any, scalar: Any) -> Any:
    """Return a float in every lane."""
    return LanesType(scalar)(scalar), lambda _, builder, __, values: _broadcast(builder, *values)


@_intrinsic
def where(_: Any, mask: Any, yes: Any, no: Any) -> Any:
    """Choose lane by lane. One of the two choices may be a scalar."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.select(*_widen(context, builder, signature.args, values))

    lanes: Any = _common_type(yes, no)
    return lanes(mask, yes, no), emit


@_intrinsic
def every(_: Any, mask: Any) -> Any:
    """Return whether a comparison holds in all lanes."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        bits = ir.IntType(mask.width)
        return builder.icmp_unsigned("==", builder.bitcast(values[0], bits), bits(-1))

    return types.boolean(mask), emit


def _fold(builder: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    size = vector.type.count
    while size := size // 2:
        halves = (ir.VectorType(_I32, size)(list(range(i, i + size))) for i in (0, size))
        vector = combine(*(builder.shuffle_vector(vector, vector, half) for half in halves))
    return builder.extract_element(vector, _I32(0))


@_intrinsic
def total(_: Any, x: Any) -> Any:
    """Return the sum of the lanes, in a fixed order."""
    return x.dtype(x), lambda _, builder, __, values: _fold(builder, values[0], builder.fadd)


@_intrinsic
def smallest(_: Any, x: Any) -> Any:
    """Return the least of the lanes."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _fold(
            builder, values[0], lambda a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b)
        )

    return x.dtype(x), emit


def _first_lanes(builder: Any, count: Any, width: int) -> Any:
    steps = ir.VectorType(_I32, width)(list(range(width)))
    return builder.icmp_signed("<", steps, _broadcast(builder, builder.trunc(count, _I32), width))


@_intrinsic
def leading(_: Any, count: Any, x: Any, rest: Any) -> Any:
    """Return x in the first `count` lanes, and `rest` in the others."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        choices = _widen(context, builder, signature.args[1:], values[1:])
        return builder.select(_first_lanes(builder, values[0], x.width), *choices)

    return x(types.intp, x, rest), emit


def _float_format(lanes: LanesType) -> tuple[Any, int, int]:
    """Return the integer vector of the same size, the mantissa's bits, and the exponent's bias."""
    bits = lanes.dtype.bitwidth
    return (ir.VectorType(ir.IntType(bits), lanes.width), *{32: (23, 127), 64: (52, 1023)}[bits])


@_intrinsic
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


@_intrinsic
def exponent(_: Any, x: Any) -> Any:
    """Return floor(log2(x)) for positive normal x."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        integers, mantissa, bias = _float_format(x)
        field = builder.lshr(builder.bitcast(values[0], integers), integers(mantissa))
        vector, words = values[0].type, ir.VectorType(_I32, x.width)
        field = field if integers == words else builder.trunc(field, words)
        return builder.fsub(builder.sitofp(field, vector), vector(float(bias)))

    return x(x), emit


def _locate(context: Any, builder: Any, array: Any, value: Any, indices: list[Any]) -> Any:
    """Return a pointer to this element, and how many elements its last axis has left."""
    view = context.make_array(array)(context, builder, value)
    pointer = cgutils.get_item_pointer(
        context, builder, array, view, indices, boundscheck=context.enable_boundscheck
    )
    return pointer, builder.sub(cgutils.unpack_tuple(builder, view.shape)[-1], indices[-1])


def _indices(context: Any, builder: Any, index: Any, value: Any) -> list[Any]:
    if isinstance(index, types.Integer):
        return [context.cast(builder, value, index, types.intp)]
    parts = zip(index, cgutils.unpack_tuple(builder, value), strict=True)
    return [context.cast(builder, part, kind, types.intp) for kind, part in parts]


def _access(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """Emit `load` (two arguments) or `store` (three), masked at the end of the last axis."""
    array, index = signature.args[:2]
    indices = _indices(context, builder, index, values[1])
    pointer, left = _locate(context, builder, array, values[0], indices)
    align, storing = array.dtype.bitwidth // 8, len(values) == 3
    vector = values[2].type if storing else context.get_value_type(signature.return_type)
    pointer, width = builder.bitcast(pointer, vector.as_pointer()), vector.count
    loaded = cgutils.alloca_once(builder, vector)
    fits = builder.icmp_signed(">=", left, left.type(width))
    with builder.if_else(fits, likely=True) as (whole, part):
        with whole:
            if storing:
                builder.store(values[2], pointer, align=align)
            else:
                builder.store(builder.load(pointer, align=align), loaded)
        with part:
            mask = _first_lanes(builder, left, width)
            name = f"llvm.masked.{'store' if storing else 'load'}.{_suffix(vector)}.p0"
            if storing:
                _call(builder, name, ir.VoidType(), values[2], pointer, _I32(align), mask)
            else:
                zeros = vector(None)
                builder.store(
                    _call(builder, name, vector, pointer, _I32(align), mask, zeros), loaded
                )
    return context.get_dummy_value() if storing else builder.load(loaded)


@_intrinsic
def item(_: Any, array: Any, index: Any) -> Any:
    """Read one scalar, without the test for a negative index that Numba would add."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        indices = _indices(context, builder, index, values[1])
        return builder.load(_locate(context, builder, array, values[0], indices)[0])

    return array.dtype(array, index), emit


@_intrinsic
def flat(_: Any, array: Any, index: Any) -> Any:
    """Read one scalar of a C array, by its place in memory."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        view = context.make_array(array)(context, builder, values[0])
        if context.enable_boundscheck:
            cgutils.do_boundscheck(context, builder, values[1], view.nitems)
        return builder.load(builder.gep(view.data, [values[1]]))

    return (array.dtype(array, types.intp), emit) if array.layout == "C" else None


@_intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """Read lanes along the last axis of a C array, from `index` on. Past its end they are 0."""
    return (LanesType(array.dtype)(array, index), _access) if array.layout == "C" else None


@_intrinsic
def load_narrow(_: Any, array: Any, index: Any) -> Any:
    """Read as `load` does, but NARROW_BYTES only."""
    return (_narrow(array.dtype)(array, index), _access) if array.layout == "C" else None


@_intrinsic
def narrow_zeros(_: Any, array: Any) -> Any:
    """Return zeros of the type that `load_narrow` gives."""
    lanes = _narrow(array.dtype)
    return lanes(array), lambda context, *_: context.get_value_type(lanes)(None)


@_intrinsic
def store(_: Any, array: Any, index: Any, value: Any) -> Any:
    """Write lanes along the last axis of a C array, from `index` on, but not past its end."""
    fits = array.layout == "C" and isinstance(value, LanesType) and value.dtype == array.dtype
    return (types.void(array, index, value), _access) if fits else None


class _StackType(types.Type):  # type: ignore[misc]
    def __init__(self, array: Any) -> None:
        self.array = array
        super().__init__(f"Stack({array})")


@register_model(_StackType)
class _StackModel(models.StructModel):  # type: ignore[misc]
    def __init__(self, manager: Any, stack: _StackType) -> None:
        super().__init__(manager, stack, [("array", stack.array)])


@_intrinsic
def stack(_: Any, array: Any) -> Any:
    """View scratch memory (size, WIDTH) as an array whose elements are lanes."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        context.nrt.incref(builder, array, values[0])
        view = cgutils.create_struct_proxy(signature.return_type)(context, builder)
        view.array = values[0]
        return view._getvalue()

    return _StackType(array)(array), emit


def _type_getitem(stack: Any, index: Any) -> Any:
    return LanesType(stack.array.dtype) if isinstance(stack, _StackType) else None


def _type_setitem(stack: Any, index: Any, value: Any) -> Any:
    return types.void if value == _type_getitem(stack, index) else None


def _lower_item(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    array, (index,) = (
        signature.args[0].array,
        _indices(context, builder, signature.args[1], values[1]),
    )
    view = context.make_array(array)(context, builder, builder.extract_value(values[0], 0))
    if context.enable_boundscheck:
        cgutils.do_boundscheck(context, builder, index, builder.extract_value(view.shape, 0))
    vector = context.get_value_type(LanesType(array.dtype))
    pointer = builder.gep(builder.bitcast(view.data, vector.as_pointer()), [index])
    align = array.dtype.bitwidth // 8
    if len(values) == 2:
        return builder.load(pointer, align=align)
    builder.store(values[2], pointer, align=align)
    return context.get_dummy_value()


type_callable(operator.getitem)(lambda context: _type_getitem)
type_callable(operator.setitem)(lambda context: _type_setitem)
lower_builtin(operator.getitem, _StackType, types.Integer)(_lower_item)
lower_builtin(operator.setitem, _StackType, types.Integer, LanesType)(_lower_item)
