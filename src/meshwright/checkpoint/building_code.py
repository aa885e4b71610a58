"""Finds code that set a `meta` model's weights while it was built, and that `Initialiser` does not run again.

Such a write often leaves no trace on the tensor: one through `.data`, one before a deep copy, a replaced
parameter, or `trunc_normal_`, which skips `meta` tensors. So this reads the bytecode of the constructors, of
the script up to its call of ours, and of the functions that those name.
"""

import contextlib
import dis
import inspect
import itertools
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn

# Their constructors leave initial values to methods that `Initialiser` knows.
_LIBRARIES = frozenset({"torch", "transformers", "peft", "meshwright", *sys.stdlib_module_names}) - {
    "__main__"
}
_WRITES = {name for name in (*dir(nn.init), *dir(Tensor)) if name.endswith("_") and name[0] != "_"} - {
    *("requires_grad_", "share_memory_", "detach_", "squeeze_", "unsqueeze_", "t_", "transpose_")
}
# A script writes to other tensors too. So there only fills count, in functions that use one of these names.
_FILLS = _WRITES & {*dir(nn.init), "zero_", "fill_"}
_ABOUT_WEIGHTS = frozenset({"weight", "bias", "init", "parameters", "named_parameters", "Parameter"})


class Code(NamedTuple):
    """A piece of the user's code, with what its global and enclosed names refer to."""

    code: CodeType
    names: Mapping[str, Any]
    end: int = sys.maxsize  # The offset up to which it has run.

    @classmethod
    def of(cls, function: FunctionType) -> "Code":
        names = dict(function.__globals__)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            with contextlib.suppress(ValueError):  # The variable may have no value yet.
                names[name] = cell.cell_contents
        return cls(function.__code__, names)


def calling_script() -> list[Code]:
    """Returns the running functions of the file that called Meshwright, each up to its current line."""
    frames: list[FrameType] = []
    frame = inspect.currentframe()
    while frame is not None:
        if _is_users(frame.f_globals.get("__name__")) and (
            not frames or frame.f_globals is frames[0].f_globals
        ):
            frames.append(frame)
        frame = frame.f_back
    return [Code(frame.f_code, frame.f_globals, frame.f_lasti) for frame in frames]


def lost_writes(
    model: nn.Module,
    owners: Iterable[nn.Module],
    script: list[Code],
    is_run_again: Callable[[nn.Module, str], bool],
) -> list[str]:
    """Returns `file:line` for each function that seems to set weights, and is not run again.

    `owners` are the modules that hold an initialised tensor, at any depth.
    """
    methods: dict[str, list[FunctionType]] = defaultdict(list)
    for kind, module in {type(module): module for module in model.modules()}.items():
        for name, member in (item for base in kind.__mro__ for item in vars(base).items()):
            function = _users_function(member)
            if function and name not in ("__init__", "forward") and not is_run_again(module, name):
                methods[name].append(function)
    seen = {each.code for each in script}
    in_constructors, in_script = _Reader(methods, _WRITES, seen), _Reader(methods, _FILLS, seen)
    for kind in dict.fromkeys(map(type, owners)):
        has_stock_reset = not _is_users(getattr(getattr(kind, "reset_parameters", None), "__module__", ""))
        for base in kind.__mro__:
            if constructor := _users_function(vars(base).get("__init__")):
                in_constructors.follow(Code.of(constructor), True, has_stock_reset)
    for each in script:
        in_script.read(each, False, False)
    return list(in_constructors.places | in_script.places)


class _Reader:
    """Reads each function once, and collects in `places` the first write of each."""

    def __init__(
        self, methods: Mapping[str, list[FunctionType]], writes: set[str], seen: set[CodeType]
    ) -> None:
        self._methods, self._writes, self._seen = methods, writes, seen
        self.places: dict[str, None] = {}

    def follow(self, source: Code, is_about_weights: bool, has_stock_reset: bool = False) -> None:
        if source.code not in self._seen:
            self._seen.add(source.code)
            self.read(source, is_about_weights, has_stock_reset)

    def read(self, source: Code, is_about_weights: bool, has_stock_reset: bool) -> None:
        steps = [step for step in dis.get_instructions(source.code) if step.offset < source.end]
        steps = [step for step in steps if step.opname != "EXTENDED_ARG"]
        is_about_weights |= any(_loaded_name(step) in _ABOUT_WEIGHTS for step in steps)
        if is_about_weights and (write := next(_writes(steps, self._writes, has_stock_reset), None)):
            self.places[f"{source.code.co_filename}:{write.positions and write.positions.lineno}"] = None
        for callee in self._named(source, steps):
            self.follow(callee, is_about_weights)

    def _named(self, source: Code, steps: list[dis.Instruction]) -> Iterator[Code]:
        """Yields the user's functions that these steps name or, inside a function, define."""
        found: Any = None
        for step in steps:
            name, members = _loaded_name(step), vars(found) if isinstance(found, ModuleType) else {}
            is_attribute = step.opname in ("LOAD_ATTR", "LOAD_METHOD")
            found = (members if is_attribute else source.names).get(name)
            if function := _users_function(found):
                yield Code.of(function)
            elif is_attribute:
                yield from map(Code.of, self._methods.get(name, ()))
            elif isinstance(step.argval, CodeType) and (
                source.code.co_name != "<module>" or step.argval.co_name.startswith("<")
            ):
                yield Code(step.argval, source.names)


def _writes(
    steps: list[dis.Instruction], writes: set[str], has_stock_reset: bool
) -> Iterator[dis.Instruction]:
    """Yields the steps that call one of `writes`, write through `.data`, or replace a layer's parameter."""
    pending: set[str] = set()  # The names loaded since the last store to an object.
    for before, step in itertools.pairwise(steps):
        name = _loaded_name(step)
        if name in writes or (name == "from_pretrained" and _loaded_name(before).startswith("Embedding")):
            yield step
        elif step.opname == "STORE_ATTR":
            is_own = "self" in (before.argval if isinstance(before.argval, tuple) else [before.argval])[-1:]
            is_replaced = not is_own or (has_stock_reset and step.argval in ("weight", "bias"))
            if ("Parameter" in pending and is_replaced) or (step.argval == "data" and not is_own):
                yield step
            pending.clear()
        elif step.opname in ("STORE_SUBSCR", "STORE_SLICE"):
            if "data" in pending:
                yield step
            pending.clear()
        elif name != "data" or step.opname == "LOAD_ATTR":
            pending.add(name)


def _loaded_name(step: dis.Instruction) -> str:
    """Returns the attribute, or the global or enclosed name, that a step loads, or else an empty string."""
    loads = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
    return step.argval if step.opname in loads else ""


def _users_function(member: Any) -> FunctionType | None:
    """Returns the function behind any decorators, or None if it is no function or is a library's."""
    if type(member) not in (FunctionType, staticmethod, classmethod):
        return None
    function = inspect.unwrap(member)
    return function if isinstance(function, FunctionType) and _is_users(function.__module__) else None


def _is_users(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] not in _LIBRARIES
