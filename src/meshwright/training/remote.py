"""Placeholders for the parameters and gradients that live on other ranks' pipeline stages."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from meshwright import torch_internals as internals
from meshwright.capture.results import Withheld
from meshwright.errors import UsageError
from meshwright.rules.factories import is_random

aten = torch.ops.aten

_COPIES = (
    aten.detach,
    aten.alias,
    aten.clone,
    aten.zeros_like,
    aten.full_like,
    aten.empty_like,
    aten._to_copy,
)


class RemoteTensor(Withheld):
    """A tensor of another pipeline stage. It has a shape and a dtype, but no data.

    Every rank thus sees every parameter, and builds the same parameter groups. A copy is another placeholder,
    and a write does nothing. A read raises, since this rank does not have the values.
    """

    @staticmethod
    def like(
        tensor: Tensor, advice: str, dtype: torch.dtype | None = None, device: Any = None
    ) -> "RemoteTensor":
        """Returns a placeholder with the shape of `tensor`. `advice` is the error for a read of it."""
        absent = internals.stand_in(
            RemoteTensor, tensor.shape, None, dtype or tensor.dtype, device or tensor.device
        )
        absent.advice = advice
        return absent

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"<tensor of shape {list(self.shape)} on another stage>"

    def __deepcopy__(self, memo: Any) -> Any:
        copy = self.detach()
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A fused optimizer's zero_grad. Caught here, since at dispatch a DTensor in the list may come first.
        if getattr(func, "__name__", None) == "_foreach_zero_":
            present = [x for x in args[0] if not is_absent(x)]
            return func(present) if present else None
        return internals.NO_TORCH_FUNCTION(func, types, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if isinstance(first := args[0], RemoteTensor):
            if is_random(func):  # The ranks' generators would diverge, as would a tied weight's copies.
                raise UsageError(
                    "In a pipeline, random numbers cannot be drawn into the parameters or their gradients. "
                    "Initialise the model before mw.parallelize, or pass whole tensors to load_state_dict."
                )
            if internals.schema(func).written == ("self",):
                return first
            # Autograd adds the gradients of calls that share one backward.
            is_sum = func is aten.add.Tensor and is_absent(args[1]) and args[1].shape == first.shape
            if is_sum or func.overloadpacket in _COPIES:
                settings = kwargs or {}
                return cls.like(first, first.advice, settings.get("dtype"), settings.get("device"))
        return super().__torch_dispatch__(func, types, args, kwargs)


def is_absent(tensor: Any) -> bool:
    """Whether a tensor is a placeholder for one on another pipeline stage."""
    return isinstance(tensor, RemoteTensor)


def absent_parameter(name: str, full: Tensor, dtype: torch.dtype, device: torch.device) -> RemoteTensor:
    """Returns the placeholder for a parameter of another stage."""
    advice = f"{name} lies on another rank's stage. Use mw.full_state_dict(model) to read all the weights."
    return RemoteTensor.like(full, advice, dtype, device)


def absent_gradient(parameter: Tensor) -> RemoteTensor:
    """Returns the placeholder for the `.grad` of another stage's parameter.

    With None there, code that needs every gradient, such as a global norm, would skip it in silence.
    """
    advice = (
        "In a pipeline a rank has only its own stages' gradients. Use mw.clip_grad_norm_(model, max_norm) "
        "for their norm, and precision='fp16' in place of a GradScaler."
    )
    return RemoteTensor.like(parameter, advice)


@contextlib.contextmanager
def without_absent_gradients(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Sets placeholder gradients to None for the length of an optimizer's step.

    Optimizers skip a parameter with no gradient, and keep no state for it. The placeholders are then put
    back, or a norm that is taken after the step would cover only this rank's stages.
    """
    held = (p for group in optimizer.param_groups for p in group["params"])
    gradients = [(p, p.grad) for p in held if is_absent(p) and p.grad is not None]
    for parameter, _ in gradients:
        parameter.grad = None
    yield
    for parameter, gradient in gradients:
        parameter.grad = gradient
