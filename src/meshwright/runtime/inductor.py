"""Calls Inductor on a traced function, through its private API.

`torch.compile` would first trace the Python that we generated, and then check on every call what a program
already guarantees. Calling Inductor directly also lets compiled code free each operand after its last use.
"""

import contextlib
import os
import platform
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from meshwright.cache import cache_folder

Boxed = Callable[[list[Any]], Sequence[Tensor]]  # It empties the list of arguments that it is given.

_FOLDER_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
_SETTINGS = {
    "deterministic": True,  # Replicas and resumed runs must round alike, whichever kernel timed fastest.
    "layout_optimization": False,  # Convolutions keep the memory format of the model.
    "comprehensive_padding": False,  # Saved tensors take the bytes that the plan counts.
}


def can_keep_rounding(device: torch.device) -> bool:
    """Whether Inductor can be told to round at every cast. Its older code for CPUs skips some regardless."""
    return device.type != "cpu" or torch.__version__ >= "2.13"


class Compilation:
    """Compiles one function with symbolic sizes.

    Make its example arguments with `size` and `tensor`, then call `compile`, and then `guard`. With
    `keeps_rounding`, the compiled code rounds after every op, as eager PyTorch does.
    """

    def __init__(self, keeps_rounding: bool) -> None:
        from torch._subclasses.fake_tensor import FakeTensorMode
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        self._env = ShapeEnv(duck_shape=False)
        self._mode = FakeTensorMode(shape_env=self._env)
        self._symbols: list[Any] = []
        # Off by default, since it also disables fused multiply-adds on a GPU.
        self._settings = _SETTINGS | {"emulate_precision_casts": keeps_rounding}

    def size(self, example: int) -> Any:
        """Returns a new symbolic size, of at least 2."""
        from torch._dynamo.source import ConstantSource
        from torch.fx.experimental.symbolic_shapes import DimDynamic

        source = ConstantSource(f"size{len(self._symbols)}")
        symbol = self._env.create_symbol(example, source, DimDynamic.DYNAMIC)
        self._symbols.append(self._env.create_symintnode(symbol, hint=example, source=source))
        return self._symbols[-1]

    def tensor(self, shape: Sequence[Any], strides: Sequence[Any], like: Tensor) -> Tensor:
        """Returns a fake tensor with this shape and these strides, and the dtype and device of `like`."""
        with self._mode:
            return torch.empty_strided(shape, strides, dtype=like.dtype, device=like.device)

    def compile(self, function: Callable[..., Any], tensors: Sequence[Tensor], backend: str) -> Boxed:
        """Compiles `function(*sizes, *tensors)`, where the sizes are those made by `size`."""
        from torch._dynamo import lookup_backend
        from torch._guards import TracingContext, tracing
        from torch._inductor import config
        from torch._inductor.compile_fx import compile_fx_inner
        from torch._inductor.decomposition import select_decomp_table
        from torch._inductor.virtualized import V
        from torch.fx.experimental.proxy_tensor import make_fx

        arguments = [*self._symbols, *tensors]
        settings = {name: value for name, value in self._settings.items() if hasattr(config, name)}
        if platform.machine() == "x86_64" and config.cpp.vec_isa_ok is None:
            # Any compiler that torch accepts has AVX2 and AVX-512, and probing for them takes ten seconds.
            settings["cpp.vec_isa_ok"] = True
        with tracing(TracingContext(self._mode)), config.patch(settings), _own_cache():
            table = select_decomp_table() if backend == "inductor" else None
            module = make_fx(function, table, tracing_mode="symbolic")(*arguments)
            module.graph.eliminate_dead_code()
            module.recompile()
            if backend != "inductor":
                return _boxed(lookup_backend(backend)(module, arguments))
            # Results then keep the strides that they have unfused, for which later ops were priced.
            output: Any = module.graph.output_node()
            output.meta["user_visible_output_idxs"] = list(range(len(output.args[0])))
            with V.set_fake_mode(self._mode):
                return compile_fx_inner(module, arguments, is_inference=True)

    def guard(self) -> Callable[[Sequence[int]], bool]:
        """Returns a test of whether the compiled function is right for other values of the sizes."""
        env, code = self._env, self._env.produce_guards_expression(self._symbols, ignore_static=False)
        return lambda sizes: not code or env.evaluate_guards_expression(code, sizes)


def _boxed(function: Callable[..., Any]) -> Boxed:
    def call(arguments: list[Any]) -> Sequence[Tensor]:
        results = function(*arguments)
        arguments.clear()
        return results

    return call


@contextlib.contextmanager
def _own_cache() -> Iterator[None]:
    """Keeps compiled code with our other caches, unless the user has chosen a folder for Inductor's."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir

    before, folder = cache_dir(), cache_folder() / "inductor"
    if before == default_cache_dir():
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            os.environ[_FOLDER_VARIABLE] = str(folder.absolute())
    try:
        yield
    finally:
        os.environ[_FOLDER_VARIABLE] = before
