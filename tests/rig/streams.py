"""Streams, events and the host's waits. native.cpp keeps the clocks that say what is ordered."""

import contextlib
import ctypes
import sys
from pathlib import Path

import torch

from tests.rig import counters, native

_NOT_THE_CALLER = (str(native.TORCH_FOLDER), str(Path(__file__).parent) + "/", contextlib.__file__)
_SYNC_MODES = ("default", "warn", "error")
_sync_mode = [0]
_when_seen = []  # A stream, the number of a kernel on it, and what to call once the host knows that it ran.


class MissingWait(RuntimeError):
    """Two accesses to the same memory, one of them a write, that a GPU may run in either order."""


def launch(name, device, read, written):
    """Puts a kernel on the current stream, and returns its number there."""
    time = native.launch(device)
    note_accesses(name, read, writes=False)
    note_accesses(name, written, writes=True)
    return time


def note_accesses(name, tensors, writes):
    for x in tensors:
        if other := native.access(x._cdata, writes, name.encode()):
            raise MissingWait(
                f"{name} {'writes' if writes else 'reads'} a {x.dtype} tensor of shape {tuple(x.shape)} that "
                f"{other.decode()} may still be using on another stream. Wait for that work first."
            )


def when_host_has_seen(device, time, action):
    _when_seen.append((native.current_stream(device), time, action))


def host_wait(device):
    current_stream(device).synchronize()


def _caller():
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_NOT_THE_CALLER):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


@native.WaitHook
def _after_wait(device, blocks, error):
    """No exception can cross C++, so its message is handed over, and raised there."""
    try:
        seen = [entry for entry in _when_seen if native.host_has_seen(*entry[:2])]
        _when_seen[:] = [entry for entry in _when_seen if not native.host_has_seen(*entry[:2])]
        for *_, action in seen:
            action()
        for counts in counters.active if blocks else ():
            counts.host_waits[_caller()] += 1
            counts.synchronized_devices.add(device)
        if blocks and _SYNC_MODES[_sync_mode[0]] == "error":
            raise RuntimeError("called a synchronizing CUDA operation")
    except Exception as cause:
        message = str(cause).encode()[: native.ERROR_BYTES - 1]
        ctypes.memmove(error, message, len(message))


def device_index(device):
    if device is not None and not isinstance(device, int):
        device = torch.device(device).index
    return native.get_device() if device is None or device < 0 else device


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False, external=False):
        # `elapsed_time` refuses instances of a subclass.
        return torch.Event("cuda", enable_timing=enable_timing)


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **identity):
        if identity:
            return super().__new__(cls, **identity)
        return super().__new__(cls, torch.device("cuda", device_index(device)))

    @property
    def cuda_stream(self):
        return self.stream_id


def _stream(device, number):
    return Stream(stream_id=number, device_index=device, device_type=int(torch._C._autograd.DeviceType.CUDA))


def current_stream(device=None):
    return _stream(device_index(device), native.current_stream(device_index(device)))


def _set_sync_debug_mode(mode):
    _sync_mode[0] = _SYNC_MODES.index(mode) if isinstance(mode, str) else mode


def install():
    native.set_wait_hook(_after_wait)
    vars(torch.cuda).update(
        Event=Event,
        Stream=Stream,
        current_stream=current_stream,
        default_stream=lambda device=None: _stream(device_index(device), 0),
        set_stream=torch.accelerator.set_stream,
        synchronize=lambda device=None: torch.accelerator.synchronize(device_index(device)),
        is_current_stream_capturing=lambda: False,
        get_sync_debug_mode=lambda: _sync_mode[0],
        set_sync_debug_mode=_set_sync_debug_mode,
    )
