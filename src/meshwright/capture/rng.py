"""Numbers the random ops of a step, in the same way under capture and in an eager run."""

import torch

from meshwright.errors import CaptureError

_TOKEN_LIMIT = 1 << 62


class Draws:
    """Reads ids off the global generator, so that code which restores its state replays an id.

    Use it inside `torch.random.fork_rng`, since it seeds that generator.
    """

    def __init__(self) -> None:
        self._twin = torch.Generator().manual_seed(0x6D657368)
        torch.default_generator.set_state(self._twin.get_state())
        self._ids: dict[int, int] = {}
        self._fresh = self._token(self._twin)

    def next_id(self, may_replay: bool) -> int:
        token = self._token(torch.default_generator)
        if token == self._fresh:
            self._ids[token] = len(self._ids)
            self._fresh = self._token(self._twin)
        elif not (may_replay and token in self._ids):
            raise CaptureError(
                "The model seeds or rewinds the random generator inside a step. "
                "Draw those numbers outside the model, and pass them in with the batch."
            )
        return self._ids[token]

    @staticmethod
    def _token(generator: torch.Generator) -> int:
        return int(torch.randint(_TOKEN_LIMIT, (), generator=generator, device="cpu"))
