"""Numbers the random ops of a step, in the same way under capture and in an eager run."""

import torch

from meshwright.errors import CaptureError

_TOKEN_LIMIT = 1 << 62


class Draws:
    """Gives each random op an id, and the same id again when gradient checkpointing replays the op.

    Each op takes a token from the global generator, so code that restores the generator's state gets the same
    token again. A private generator with the same seed tells which token would be new.

    Use it inside `torch.random.fork_rng`, since it seeds the global generator.
    """

    def __init__(self) -> None:
        self._reference = torch.Generator().manual_seed(0x6D657368)
        torch.default_generator.set_state(self._reference.get_state())
        self._ids: dict[int, int] = {}
        self._fresh = self._token(self._reference)

    def next_id(self, may_replay: bool) -> int:
        """Returns the next op's id. Raises `CaptureError` if the model has seeded or rewound the generator.

        With `may_replay`, a rewind to an earlier op is allowed, and gives that op's id.
        """
        token = self._token(torch.default_generator)
        if token == self._fresh:
            self._ids[token] = len(self._ids)
            self._fresh = self._token(self._reference)
        elif not (may_replay and token in self._ids):
            raise CaptureError(
                "The model seeds or rewinds the random generator inside a step. "
                "Draw those numbers outside the model, and pass them in with the batch."
            )
        return self._ids[token]

    @staticmethod
    def _token(generator: torch.Generator) -> int:
        return int(torch.randint(_TOKEN_LIMIT, (), generator=generator, device="cpu"))
