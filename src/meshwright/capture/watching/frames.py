"""Keeps track of the model's running frames, and decides which of them to follow."""

import inspect
import signal
import types
from types import FrameType
from typing import Any

import torch

from meshwright.capture.watching.accesses import STATEFUL, Accesses
from meshwright.capture.watching.bytecode import decode
from meshwright.capture.watching.functions import function_of
from meshwright.capture.watching.locations import PLAIN
from meshwright.capture.watching.origins import Origin, origin_of_frame
from meshwright.capture.watching.shadow import SYMBOLIC, ShadowFrame, plain_function
from meshwright.torch_internals import has_saved_tensor_hooks, is_below_autograd

# Besides a custom function and checkpointing, only these make autograd call the model's code.
_HOOKS = frozenset(
    {
        "register_hook",
        "register_prehook",
        "register_hooks",
        "register_multi_grad_hook",
        "register_post_accumulate_grad_hook",
        "saved_tensors_hooks",
    }
)
_IRREGULAR = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_GENERATOR
_MAY_DIFFER = (torch.Tensor, tuple, *STATEFUL, *SYMBOLIC)


class Frames:
    """Keeps a `ShadowFrame` for each running frame of the model. It is the listener of `events`."""

    def __init__(self, log: Accesses) -> None:
        self.log, self.is_complete = log, True
        self.may_have_hooked_backward = False
        self._frames: dict[FrameType, ShadowFrame] = {}
        self._nested: dict[int, types.CodeType] = {}  # The code of functions that the call itself may make.
        self._entered: dict[int, types.CodeType] = {}
        self._calls: dict[
            tuple[Any, ...], list[Any]
        ] = {}  # Holds the arguments, so that their ids stay theirs.
        self._aside: FrameType | None = None  # A running frame that is no part of the step.
        self._handlers = {id(plain_function(signal.getsignal(each))) for each in signal.valid_signals()}

    def enter(self, frame: FrameType) -> bool:
        caller, code = frame.f_back, frame.f_code
        if self._aside is not None or (
            origin_of_frame(frame) is not Origin.MODEL and caller not in self._frames
        ):
            return False
        function = function_of(frame)
        if id(function) in self._handlers or _is_aside(frame):
            self._aside = frame
            return True
        self.may_have_hooked_backward |= has_saved_tensor_hooks()
        if self._frames:
            next(reversed(self._frames.values())).hand_over(frame)
        if self._is_repeat(frame, function):
            self._frames[frame] = ShadowFrame(self.log, {})
            return True
        shadow = self._frames[frame] = ShadowFrame(self.log, decode(code))
        if id(code) not in self._entered:
            self._entered[id(code)] = code
            self.may_have_hooked_backward |= not _HOOKS.isdisjoint(code.co_names)
            self._nested.update({id(each): each for each in code.co_consts if type(each) is types.CodeType})
        if function is None:
            self.is_complete = False
            return True
        shadow.cells = dict(zip(code.co_freevars, function.__closure__ or ()))
        if id(code) not in self._nested:
            self.log.names.update({id(cell): name for name, cell in shadow.cells.items()})
            self.log.names.setdefault(id(function), function.__name__)
            self.log.frame = frame
            self.log.defaults(function)
        return True

    def _is_repeat(self, frame: FrameType, function: Any) -> bool:
        """Whether the same call was followed before, as a config's `__getattribute__` is in every layer."""
        if frame.f_code.co_flags & _IRREGULAR:
            return False
        given = [function, *frame.f_locals.values()]
        key: list[Any] = []
        for each in given:
            kind = type(each)
            if kind in PLAIN:
                key.append((kind, each))
            elif issubclass(kind, _MAY_DIFFER) or id(each) in self.log.written:
                return False
            else:
                key.append(id(each))
        return self._calls.setdefault(tuple(key), given) is not given

    def step(self, frame: FrameType) -> None:
        if (shadow := self._frames.get(frame)) is not None:
            try:
                shadow.step(frame)
            except Exception:  # An exotic object has confused the shadow. The model must still run.
                self.is_complete = False

    def leave(self, frame: FrameType, result: Any) -> None:
        if frame is self._aside:
            self._aside = None
        elif self._frames.pop(frame, None) and (caller := self._frames.get(frame.f_back)):  # type: ignore[arg-type]
            caller.receive(result)


def _is_aside(frame: FrameType) -> bool:
    """Whether a frame runs an import, a finalizer or an op's kernel, none of which capture freezes."""
    is_import = frame.f_back is not None and frame.f_back.f_code.co_filename.startswith("<frozen importlib")
    return is_import or frame.f_code.co_name in ("__del__", "__torch_dispatch__") or is_below_autograd()
