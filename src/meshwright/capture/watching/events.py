"""Reports each instruction that the model's code runs in this thread, beside any debugger or coverage tool.

It uses `sys.monitoring`, and `sys.settrace` on Python 3.11, which lacks that.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, Protocol

from meshwright.capture.watching.origins import Origin, origin_of

_WATCHED = (Origin.MODEL, Origin.CONTAINER)
_TOOL_IDS = (4, 3)  # The others are reserved for debuggers, coverage, profilers and optimizers.


class Listener(Protocol):
    is_complete: bool  # Set to False if events may have been lost.

    def enter(self, frame: FrameType) -> bool:
        """A frame starts or resumes. Returns whether to report its instructions."""

    def step(self, frame: FrameType) -> None:
        """The instruction at `frame.f_lasti` is about to run."""

    def leave(self, frame: FrameType, result: Any) -> None:
        """A frame returns, yields or raises."""


def reporting_to(listener: Listener) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which `listener` hears of the model's frames."""
    return _monitoring(listener) if hasattr(sys, "monitoring") else _tracing(listener)


def unwatched(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates a function that runs none of the model's code, so that it runs at full speed.

    Under `sys.settrace`, even frames that are not reported take several times as long.
    """
    if hasattr(sys, "monitoring"):
        return function

    @functools.wraps(function)
    def paused(*args: Any, **kwargs: Any) -> Any:
        ours = sys.gettrace()
        tracer = getattr(ours, "__self__", None)
        if type(tracer) is not _Tracer:
            return function(*args, **kwargs)
        sys.settrace(tracer.other)
        try:
            return function(*args, **kwargs)
        finally:
            tracer.other = sys.gettrace()
            sys.settrace(ours)

    return paused


class _Tracer:
    """A trace function that also passes every event on to `other`, the one that it has displaced."""

    def __init__(self, listener: Listener) -> None:
        self.listener, self.other = listener, sys.gettrace()
        self.function = self._on_call

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        theirs = self.other and self._forward(self.other, frame, event, argument)
        if origin_of(frame.f_globals.get("__name__")) not in _WATCHED or not self.listener.enter(frame):
            return theirs
        step, wants_opcodes = self.listener.step, frame.f_trace_opcodes
        frame.f_trace_opcodes = True

        def on_event(frame: FrameType, event: str, argument: Any) -> Any:
            nonlocal theirs
            if event == "opcode":
                step(frame)
            elif event == "return":
                self.listener.leave(frame, argument)
                frame.f_trace_opcodes, frame.f_trace = wants_opcodes, None
            if theirs and (wants_opcodes or event != "opcode"):
                theirs = self._forward(theirs, frame, event, argument) or theirs
            return None if event == "return" else on_event

        return on_event

    def _forward(self, theirs: Any, frame: FrameType, event: str, argument: Any) -> Any:
        """Calls the other tool, which may install or remove its trace function meanwhile."""
        result = theirs(frame, event, argument)
        if sys.gettrace() is not self.function:
            self.other = sys.gettrace()
            sys.settrace(self.function)
        return result


@contextlib.contextmanager
def _tracing(listener: Listener) -> Iterator[None]:
    tracer = _Tracer(listener)
    sys.settrace(tracer.function)
    try:
        yield
    finally:
        if sys.gettrace() is tracer.function:
            sys.settrace(tracer.other)
        else:  # A debugger was started from inside the model.
            listener.is_complete = False


@contextlib.contextmanager
def _monitoring(listener: Listener) -> Iterator[None]:
    monitoring, thread = vars(sys)["monitoring"], threading.get_ident()
    events, instrumented = monitoring.events, dict[int, CodeType]()
    tool = next((each for each in _TOOL_IDS if monitoring.get_tool(each) is None), None)
    if tool is None:
        with _tracing(listener):
            yield
        return

    def on_start(code: CodeType, offset: int) -> Any:
        frame = sys._getframe(1)
        if origin_of(frame.f_globals.get("__name__")) not in _WATCHED:
            return monitoring.DISABLE
        if threading.get_ident() == thread and listener.enter(frame) and id(code) not in instrumented:
            instrumented[id(code)] = code
            monitoring.set_local_events(tool, code, events.INSTRUCTION | events.PY_RETURN | events.PY_YIELD)
        return None

    # The listener ignores frames that it has not entered, such as those of other threads.
    callbacks = {
        events.PY_START: on_start,
        events.PY_RESUME: on_start,
        events.INSTRUCTION: lambda code, offset: listener.step(sys._getframe(1)),
        events.PY_RETURN: lambda code, offset, result: listener.leave(sys._getframe(1), result),
        events.PY_YIELD: lambda code, offset, result: listener.leave(sys._getframe(1), result),
        events.PY_UNWIND: lambda code, offset, error: listener.leave(sys._getframe(1), None),
    }
    monitoring.use_tool_id(tool, "meshwright")
    try:
        for event, callback in callbacks.items():
            monitoring.register_callback(tool, event, callback)
        monitoring.set_events(tool, events.PY_START | events.PY_RESUME | events.PY_UNWIND)
        yield
    finally:
        monitoring.set_events(tool, 0)
        for code in instrumented.values():
            monitoring.set_local_events(tool, code, 0)
        for event in callbacks:
            monitoring.register_callback(tool, event, None)
        monitoring.free_tool_id(tool)
