"""Building blocks of the compiled kernels: raw copies, prefetch and counter-based randomness."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
import xxhash
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, register_jitable

_BYTES, _WORD = ir.IntType(8).as_pointer(), ir.IntType(64)
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True, "no_rewrites": True}


def _digest_of_kernels() -> str:
    """Of every file with compiled code, and of ``batch.py``, whose constants that code reads."""
    package, digest = Path(__file__).parent, xxhash.xxh3_64()
    for file in sorted(package.rglob("*.py")):
        source = file.read_bytes()
        if re.search(rb"\n@(kernel|long_kernel|inlined)\b", source) or file.name == "batch.py":
            digest.update(source)
    return digest.hexdigest()


_DIGEST = _digest_of_kernels()


def _compiler(**options: bool) -> Callable[[Callable[..., Any]], Any]:
    def compile_lazily(function: Callable[..., Any]) -> Any:
        # numba's cache goes by the name and the kernel's own file, and would miss a change to
        # what is inlined from another.
        function.__qualname__ += f"_{_DIGEST}"
        try:
            return numba.njit(cache=True, **_OPTIONS, **options)(function)
        except RuntimeError:  # numba found no writable folder for its cache
            return numba.njit(**_OPTIONS, **options)(function)

    return compile_lazily


# A kernel fills arrays that it is given, and returns none: making one for Python runs Python code,
# where a Ctrl-C would turn into a SystemError.
# A short kernel keeps the GIL: winning it back can cost more than the whole call.
kernel = _compiler()
long_kernel = _compiler(nogil=True)
# For helpers in inner loops, where a call would count references to each array that it is given.
inlined = register_jitable(forceinline=True, _nrt=False, **_OPTIONS)


def compiled(function: Any, arguments: tuple[Any, ...]) -> Any:
    """A kernel for arguments of just these types. A call to it saves the time of checking them."""
    return function.compile(tuple(map(numba.typeof, arguments)))


@intrinsic
def memcpy(_: Any, target: Any, source: Any, size: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointers = [builder.inttoptr(address, _BYTES) for address in args[:2]]
        cgutils.raw_memcpy(builder, *pointers, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), emit


@intrinsic
def memzero(_: Any, target: Any, size: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        cgutils.memset(builder, builder.inttoptr(args[0], _BYTES), args[1], 0)

    return types.void(types.int64, types.int64), emit


@intrinsic
def memcmp(_: Any, left: Any, right: Any, size: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(ir.IntType(32), [_BYTES, _BYTES, ir.IntType(64)])
        function = cgutils.get_or_insert_function(builder.module, kind, "memcmp")
        return builder.call(function, [*(builder.inttoptr(a, _BYTES) for a in args[:2]), args[2]])

    return types.int32(types.int64, types.int64, types.int64), emit


@intrinsic
def byte_at(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(builder.inttoptr(args[0], _BYTES))

    return types.uint8(types.int64), emit


@intrinsic
def word_at(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(builder.inttoptr(args[0], _WORD.as_pointer()), align=1)

    return types.int64(types.int64), emit


@intrinsic
def put_word(_: Any, address: Any, word: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[1], builder.inttoptr(args[0], _WORD.as_pointer()), align=1)

    return types.void(types.int64, types.int64), emit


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


@inlined
def scramble(word: Any) -> Any:
    """The SplitMix64 finaliser: a bijection of 64-bit words that spreads every bit."""
    word = (word ^ (word >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return word ^ (word >> np.uint64(31))


@inlined
def random_word(key: int, counter: int) -> Any:
    """Word number ``counter`` of the random sequence named ``key``."""
    return scramble(np.uint64(key) + _GOLDEN * np.uint64(counter + 1))


@inlined
def random_fraction(key: int, counter: int) -> Any:
    return np.int64(random_word(key, counter) >> np.uint64(11)) * 2.0**-53


@kernel
def derive(key: int, branch: int) -> Any:
    """A non-negative 63-bit key for one branch of another. Unlike a sum, (1, 2) is not (2, 1)."""
    return np.int64(random_word(scramble(np.uint64(key)), branch) >> np.uint64(1))
