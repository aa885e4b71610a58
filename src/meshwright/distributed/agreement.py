"""Files may fail on one rank alone. All ranks then raise, so that none is left waiting."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch.distributed as dist

from meshwright.distributed.job import Job
from meshwright.errors import MeshwrightError, UsageError

Result = TypeVar("Result")


def together(
    action: Callable[[], Result], failure: str, kind: type[MeshwrightError], group: Any = None
) -> Result:
    """This rank's result, once `action` has succeeded on every rank. `failure` starts the error's message."""
    cause, verdict = None, None
    try:
        result = action()
    except Exception as error:
        is_ours = isinstance(error, MeshwrightError)
        cause, verdict = error, str(error) if is_ours else f"{type(error).__name__}: {error}"
    verdicts = everyones(verdict, group)
    for rank, reason in enumerate(verdicts):
        if reason is not None:
            where = "" if len(set(verdicts)) == 1 else f" (on rank {rank})"
            raise kind(f"{failure}{where}: {reason}") from cause
    return result


def everyones(own: Result, group: Any = None) -> list[Result]:
    gathered = [own] * (dist.get_world_size() if dist.is_initialized() else 1)
    if len(gathered) > 1:
        dist.all_gather_object(gathered, own, group)
    return gathered


def own_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


@contextlib.contextmanager
def sharing_failure(job: Job) -> Iterator[None]:
    """The others go on to `gather_or_raise`, where they would wait for a rank that has failed."""
    try:
        yield
    except Exception as error:
        job.gather_objects(str(error))
        raise


def gather_or_raise(job: Job, own: Any) -> list[Any]:
    for rank, word in enumerate(words := job.gather_objects(own)):
        if isinstance(word, str):
            raise UsageError(f"Rank {rank} could not plan: {word}")
    return words
