"""Runs a user's function on made-up tensors, to learn what tracing cannot."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor

from meshwright import torch_internals as internals
from meshwright.capture.guards.carried_state import python_randomness
from meshwright.capture.recorder import Recorder
from meshwright.errors import CaptureError
from meshwright.ir.program import Op, Value, map_leaves
from meshwright.kernels.library import tensors_of
from meshwright.kernels.user import Opaque
from meshwright.rules.user import declared_for
from meshwright.torch_internals import pytree

_SMALL = 4
_SCALES = (2.0**-10, 2.0**10)  # Powers of two, which round nothing.


@dataclass(frozen=True)
class Probe:
    """Runs one call of a user's function for real. `leaves` and `structure` are its flattened arguments."""

    recorder: Recorder
    kernel: Opaque
    leaves: tuple[Any, ...]
    structure: Any
    autocast: torch.dtype | None

    def stand_in(self, like: Value) -> Tensor:
        """Returns a traced tensor with the shape and dtype of an IR value."""
        shape = [self.recorder.traced_size(size) for size in like.shape]
        return torch.zeros(shape, dtype=like.dtype, device=self.recorder.device)

    def results(self) -> Any:
        """Runs the function at the example's sizes. Returns its result, with a stand-in for each tensor."""
        with self._real_arguments(self.recorder.example_size) as leaves:
            before = [x.clone() for x in tensors_of(leaves)]
            result = self.kernel.forward(leaves, self.structure, self.autocast)
            if not all(map(torch.equal, before, tensors_of(leaves))):
                raise CaptureError(f"{self.kernel.label} cannot be traced, and writes to its arguments.")
        found, structure = pytree.tree_flatten(result)
        if not all(leaf is None or isinstance(leaf, Tensor) for leaf in found):
            raise CaptureError(f"{self.kernel.label} cannot be traced, so it may return only tensors.")
        values = iter(self._symbolic([Value(tuple(x.shape), x.dtype) for x in tensors_of(found)]))
        return pytree.tree_unflatten(
            [x if x is None else self.stand_in(next(values)) for x in found], structure
        )

    def _symbolic(self, outputs: list[Value]) -> list[Value]:
        """Returns the outputs with symbolic sizes, where the function's rule ties them to the operands'.

        If the rule does not explain every output size, the operands' other sizes are fixed by guards.
        """
        operands = [leaf for leaf in self.leaves if isinstance(leaf, Value)]
        loose = [size for value in operands for size in value.shape]
        if declared := declared_for(self.kernel.function):
            example = [Value(map_leaves(self.recorder.example_size, v.shape), v.dtype) for v in operands]
            rule = declared(Op(self.kernel, {"leaves": tuple(example)}, tuple(outputs)))
            pairs = [pair for dims, v in zip(rule.inputs, operands) for pair in zip(dims, v.shape)]
            known = {dim: size for dim, size in reversed(pairs) if dim}
            outputs = [
                Value(tuple(known.get(dim, size) for dim, size in zip(dims, value.shape)), value.dtype)
                for dims, value in zip(rule.outputs, outputs)
            ]
            made = {dim for dims in rule.outputs for dim in dims}
            if made <= known.keys():
                return outputs
            loose = [size for dim, size in pairs if not dim or dim not in made]
        for size in (*loose, *self.leaves):
            if isinstance(size, sympy.Basic):
                self.recorder.fixed_size(size)
        return outputs

    def backward(self, wanted: Sequence[int], must_run: bool) -> tuple[list[int], bool]:
        """Runs the backward. Returns which of `wanted` get a gradient, and whether it is linear in its input.

        With `must_run`, it runs at the example's sizes and a failure is raised. Otherwise it runs at small
        sizes, and a failure is taken to mean that all get a gradient and that it is not linear.
        """
        size_of = self.recorder.example_size if must_run else self._small
        try:
            with self._real_arguments(size_of) as leaves:
                results = tensors_of(self.kernel.forward(leaves, self.structure, self.autocast))
                grads = [self._made_up(x.shape, x.dtype) for x in results]
                plain, *scaled = (
                    self.kernel.gradients(
                        leaves, self.structure, self.autocast, [grad * scale for grad in grads], wanted
                    )[1]
                    for scale in (1.0, *_SCALES)
                )
                is_linear = all(
                    x is None
                    or y is None
                    or torch.allclose(y / scale, x, rtol=1e-2, atol=1e-3, equal_nan=True)
                    for scale, found in zip(_SCALES, scaled)
                    for x, y in zip(plain, found)
                )
        except Exception as error:
            if must_run or isinstance(error, CaptureError):
                raise
            return list(wanted), False  # For example, a GPU kernel on a machine with no GPU.
        return [position for position, x in zip(wanted, plain) if x is not None], is_linear

    def _small(self, size: Any) -> Any:
        return self.recorder.example_size(size, at_most=_SMALL)

    @contextlib.contextmanager
    def _real_arguments(self, size_of: Callable[[Any], Any]) -> Iterator[list[Any]]:
        """Suspends the capture, and yields the leaves as real values. Raises if a random op then runs."""
        with internals.without_modes():
            before = self._randomness()
            yield [
                self._made_up(map_leaves(size_of, leaf.shape), leaf.dtype)
                if isinstance(leaf, Value)
                else size_of(leaf)
                for leaf in self.leaves
            ]
            if self._randomness() != before:
                raise CaptureError(
                    f"{self.kernel.label} must run as one op, and draws random numbers, which its backward "
                    "could not repeat. Draw them outside it, and pass them in."
                )

    def _randomness(self) -> Any:
        device = self.recorder.device
        states = [torch.get_rng_state()]
        if device.type == "cuda":
            states.append(torch.cuda.get_rng_state(device))
        return python_randomness(), [state.numpy().tobytes() for state in states]

    def _made_up(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Returns floats in [0, 1), which suit most functions, or integer zeros, which are valid indices."""
        numbers = torch.rand(tuple(shape), generator=torch.Generator().manual_seed(0))
        return numbers.to(self.recorder.device, dtype)
