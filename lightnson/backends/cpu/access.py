"""Move lanes between arrays and registers."""

import operator
from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import lower_builtin, models, register_model, type_callable

from .lanes import I32, WIDTH, LanesType, call, first_lanes, intrinsic, suffix

# Narrow lanes fill two vector registers, or four of NEON's. Numba's cache follows these features.
_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
NARROW_BYTES = 128 if "+avx512f" in _FEATURES.split(",") else 64


def _narrow(dtype: Any) -> LanesType:
    return LanesType(dtype, 8 * NARROW_BYTES // dtype.bitwidth)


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
    align = array.dtype.bitwidth // 8
    storing = len(values) == 3
    vector = values[2].type if storing else context.get_value_type(signature.return_type)
    pointer = builder.bitcast(pointer, vector.as_pointer())
    width = vector.count
    loaded = cgutils.alloca_once(builder, vector)
    fits = builder.icmp_signed(">=", left, left.type(width))
    with builder.if_else(fits, likely=True) as (whole, part):
        with whole:
            if storing:
                builder.store(values[2], pointer, align=align)
            else:
                builder.store(builder.load(pointer, align=align), loaded)
        with part:
            mask = first_lanes(builder, left, width)
            name = f"llvm.masked.{'store' if storing else 'load'}.{suffix(vector)}.p0"
            if storing:
                call(builder, name, ir.VoidType(), values[2], pointer, I32(align), mask)
            else:
                value = call(builder, name, vector, pointer, I32(align), mask, vector(None))
                builder.store(value, loaded)
    return context.get_dummy_value() if storing else builder.load(loaded)


@intrinsic
def item(_: Any, array: Any, index: Any) -> Any:
    """Read one scalar, without the test for a negative index that Numba would add."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        indices = _indices(context, builder, index, values[1])
        return builder.load(_locate(context, builder, array, values[0], indices)[0])

    return array.dtype(array, index), emit


@intrinsic
def flat(_: Any, array: Any, index: Any) -> Any:
    """Read one scalar of a C array, by its place in memory."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        view = context.make_array(array)(context, builder, values[0])
        if context.enable_boundscheck:
            cgutils.do_boundscheck(context, builder, values[1], view.nitems)
        return builder.load(builder.gep(view.data, [values[1]]))

    return (array.dtype(array, types.intp), emit) if array.layout == "C" else None


@intrinsic
def gather(_: Any, array: Any, first: Any, places: Any) -> Any:
    """Read array[first + place] for each lane's place, a whole number, from a flat C array."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        view = context.make_array(array)(context, builder, values[0])
        whole = builder.fptosi(values[2], ir.VectorType(I32, places.width))
        result = values[2]
        for lane in map(I32, range(places.width)):
            place = builder.sext(builder.extract_element(whole, lane), values[1].type)
            index = builder.add(values[1], place)
            if context.enable_boundscheck:
                cgutils.do_boundscheck(context, builder, index, view.nitems)
            value = builder.load(builder.gep(view.data, [index]))
            result = builder.insert_element(result, value, lane)
        return result

    fits = array.layout == "C" and array.dtype == places.dtype
    return (places(array, types.intp, places), emit) if fits else None


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """Read lanes along the last axis of a C array, from `index` on. Past its end they are 0."""
    return (LanesType(array.dtype)(array, index), _access) if array.layout == "C" else None


@intrinsic
def load_narrow(_: Any, array: Any, index: Any) -> Any:
    """Read as `load` does, but NARROW_BYTES only."""
    return (_narrow(array.dtype)(array, index), _access) if array.layout == "C" else None


@intrinsic
def narrow_zeros(_: Any, array: Any) -> Any:
    """Return zeros of the type that `load_narrow` gives."""
    lanes = _narrow(array.dtype)
    return lanes(array), lambda context, *_: context.get_value_type(lanes)(None)


@intrinsic
def store(_: Any, array: Any, index: Any, value: Any) -> Any:
    """Write lanes along the last axis of a C array, from `index` on, but not past its end."""
    fits = array.layout == "C" and isinstance(value, LanesType) and value.dtype == array.dtype
    return (types.void(array, index, value), _access) if fits else None


BLOCK = 8


@intrinsic
def transpose_block(_: Any, source: Any, index: Any, out: Any) -> Any:
    """Write the BLOCK × BLOCK square of a C matrix that begins at `index` to its mirror image."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        i, j = _indices(context, builder, index, values[1])
        vector = ir.VectorType(context.get_value_type(source.dtype), BLOCK)
        align = source.dtype.bitwidth // 8

        def rows(array: Any, value: Any, first: Any, column: Any) -> list[Any]:
            places = ([builder.add(first, first.type(k)), column] for k in range(BLOCK))
            pointers = (_locate(context, builder, array, value, place)[0] for place in places)
            return [builder.bitcast(pointer, vector.as_pointer()) for pointer in pointers]

        block = [builder.load(row, align=align) for row in rows(source, values[0], i, j)]
        woven = [k // 2 + k % 2 * BLOCK for k in range(2 * BLOCK)]
        halves = [ir.VectorType(I32, BLOCK)(half) for half in (woven[:BLOCK], woven[BLOCK:])]
        for _ in range(BLOCK.bit_length() - 1):  # so many perfect shuffles make a transpose
            pairs = zip(block[: BLOCK // 2], block[BLOCK // 2 :], strict=True)
            block = [builder.shuffle_vector(a, b, half) for a, b in pairs for half in halves]
        for column, row in zip(block, rows(out, values[2], j, i), strict=True):
            builder.store(column, row, align=align)
        return context.get_dummy_value()

    fits = source.layout == out.layout == "C" and source.dtype == out.dtype
    return (types.void(source, index, out), emit) if fits else None


class _StackType(types.Type):  # type: ignore[misc]
    def __init__(self, array: Any) -> None:
        self.array = array
        super().__init__(f"Stack({array})")


@register_model(_StackType)
class _StackModel(models.StructModel):  # type: ignore[misc]
    def __init__(self, manager: Any, stack: _StackType) -> None:
        super().__init__(manager, stack, [("array", stack.array)])


@intrinsic
def stack(_: Any, array: Any) -> Any:
    """View scratch memory (size, WIDTH) as an array whose elements are lanes."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        context.nrt.incref(builder, array, values[0])
        view = cgutils.create_struct_proxy(signature.return_type)(context, builder)
        view.array = values[0]
        return view._getvalue()

    return _StackType(array)(array), emit


@intrinsic
def lane_of(_: Any, stack: Any, index: Any, lane: Any) -> Any:
    """Read one lane of a stack's element."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        array = builder.extract_value(values[0], 0)
        data = context.make_array(stack.array)(context, builder, array).data
        place = builder.add(builder.mul(values[1], values[1].type(WIDTH)), values[2])
        return builder.load(builder.gep(data, [place]))

    return stack.array.dtype(stack, types.intp, types.intp), emit


def _type_getitem(stack: Any, index: Any) -> Any:
    return LanesType(stack.array.dtype) if isinstance(stack, _StackType) else None


def _type_setitem(stack: Any, index: Any, value: Any) -> Any:
    return types.void if value == _type_getitem(stack, index) else None


def _lower_item(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    array = signature.args[0].array
    (index,) = _indices(context, builder, signature.args[1], values[1])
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
