"""Compiling kernels with numba, and the four things that its Python cannot say."""

import functools
import gc
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import numpy as np
import xxhash
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, register_jitable

from rbpipe.lock import signals_deferred

_BYTES, _WORD = ir.IntType(8).as_pointer(), ir.IntType(64)
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True}
_DIGEST = xxhash.xxh3_64_hexdigest(
    b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))
)
_MANY = 1 << 13


def _undisturbed(compile_or_load: Callable[[Any], Any], signature: Any) -> Any:
    """An exception can leave numba broken, and the collector would add a fifth to the time."""
    with signals_deferred:
        collects = gc.isenabled()
        gc.disable()
        try:
            return compile_or_load(signature)
        finally:
            if collects:
                gc.enable()


def _compiler(**options: bool) -> Callable[[Callable[..., Any]], Any]:
    def compile_lazily(function: Callable[..., Any]) -> Any:
        # numba's cache goes by the name and the kernel's own file, and would miss a change to
        # what is inlined from another.
        function.__qualname__ += f"_{_DIGEST}"
        try:
            dispatcher = numba.njit(cache=True, **_OPTIONS, **options)(function)
        except RuntimeError:  # numba found no writable folder for its cache
            dispatcher = numba.njit(**_OPTIONS, **options)(function)
        dispatcher.compile = functools.partial(_undisturbed, dispatcher.compile)
        return dispatcher

    return compile_lazily


# A kernel fills arrays that it is given, and returns none: making one for Python runs Python code,
# where a Ctrl-C would turn into a SystemError. Code behind `if argument is not None` is compiled
# only for callers that pass that argument.
# A short kernel keeps the GIL: winning it back can cost more than the whole call.
kernel = _compiler()
long_kernel = _compiler(nogil=True)
# One that makes no array need not count references to those it is given, and is called sooner.
tiny_kernel = _compiler(_nrt=False)
# For helpers in inner loops, where a call would count references to each array that it is given.
inlined = register_jitable(forceinline=True, _nrt=False, no_rewrites=True, **_OPTIONS)


def sized_kernel(function: Any) -> Callable[..., Any]:
    """It is long if its last argument has many items, so that other threads get their turns."""
    twin = FunctionType(function.__code__, function.__globals__)
    twin.__qualname__ += "_long"
    short, long = kernel(function), long_kernel(twin)
    return lambda *args: (short if len(args[-1]) < _MANY else long)(*args)


def bound(function: Any, fixed: tuple[Any, ...], *like: Any) -> Callable[..., Any]:
    """A kernel with its first arguments, which saves the time of finding their types at each call.

    The others are not checked, and must have just the types of ``like``.
    """
    entry = function.compile(tuple(map(numba.typeof, (*fixed, *like))))
    return functools.partial(entry, *fixed)


@intrinsic
def memcpy(_: Any, target: Any, source: Any, size: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointers = [builder.inttoptr(address, _BYTES) for address in args[:2]]
        cgutils.raw_memcpy(builder, *pointers, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), emit


@intrinsic
def memcmp(_: Any, left: Any, right: Any, size: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(ir.IntType(32), [_BYTES, _BYTES, _WORD])
        function = cgutils.get_or_insert_function(builder.module, kind, "memcmp")
        return builder.call(function, [*(builder.inttoptr(a, _BYTES) for a in args[:2]), args[2]])

    return types.int32(types.int64, types.int64, types.int64), emit


@intrinsic
def call_c(_: Any, function: Any, words: Any) -> Any:
    """Call the C function at an address. Its arguments and its result are pointers or sizes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(_WORD, [_WORD] * len(words))
        arguments = cgutils.unpack_tuple(builder, args[1], len(words))
        return builder.call(builder.inttoptr(args[0], kind.as_pointer()), arguments)

    return types.int64(types.int64, types.Tuple([types.int64] * len(words))), emit


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        word = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [_BYTES, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        read, keep_in_cache, data = word(0), word(3), word(1)
        builder.call(function, [builder.inttoptr(args[0], _BYTES), read, keep_in_cache, data])

    return types.void(types.int64), emit


@inlined
def address_of(array: np.ndarray) -> int:
    return np.int64(array.ctypes.data)  # type: ignore[return-value]
