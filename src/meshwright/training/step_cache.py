"""The compiled steps of one parallel model: one for each kind of call, each valid for many sizes."""

import warnings
import weakref
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from numbers import Real

import torch
from torch import Tensor, nn

from meshwright.capture.batch import Batch, DimOf
from meshwright.capture.guards.attributes import Snapshot
from meshwright.capture.guards.globals import GlobalGuards
from meshwright.capture.results import Withheld
from meshwright.capture.trace import Request, Trace
from meshwright.compiler.compile import compile_step
from meshwright.compiler.options import Options
from meshwright.compiler.step import FixedDecisions, Step
from meshwright.data.lazy_batch import Demand
from meshwright.distributed.checksums import checksum
from meshwright.errors import MeshwrightError, UsageError
from meshwright.ir.printing import format_program
from meshwright.ir.program import Reshard, Role
from meshwright.ir.sizes import Bindings
from meshwright.runtime.executable import Executable
from meshwright.runtime.scheduled import ScheduledExecutable, executable_for
from meshwright.trees import map_nested

_MAX_STEPS = 32
_WARN_AT_VALUES = 3


@dataclass(frozen=True, eq=False)
class CachedStep:
    """A compiled step, with the guards that say which calls it may run."""

    kind: Hashable  # See `StepCache._kind`.
    snapshot: Snapshot  # Of the modules' attributes at capture.
    global_guards: GlobalGuards
    trace: Trace
    executable: Executable | ScheduledExecutable
    trained: frozenset[str]  # The keys of the inputs that get a gradient.
    state: dict[str, Tensor]  # The model's own tensors, by key.
    shapes: Mapping[str, torch.Size]  # Of the batch that it was captured on.
    fingerprint: int  # A checksum of the program and its constants, which the ranks compare on each call.
    is_random: bool  # Whether it has random ops.
    writes: bool  # Whether it writes to a buffer or the batch.
    returned: frozenset[str]  # The names of the outputs that it computes.
    demand: Demand  # Which rows of the batch each rank needs.
    read_on_host: frozenset[str]  # The keys of the inputs of which the program reads the host's copy.


class StepCache:
    """Finds the compiled step for each call, and captures a new one when no guards match.

    Every capture follows the same `FixedDecisions`, so the parameters keep their storage. The steps that were
    used last are kept.
    """

    def __init__(
        self, model: nn.Module, options: Options, fixed: FixedDecisions, device: torch.device
    ) -> None:
        self._model, self._options, self._fixed, self._device = model, options, fixed, device
        self._tensors = {**dict(model.named_parameters()), **dict(model.named_buffers())}
        self._steps: list[CachedStep] = []  # The most recently used is last.
        self._varying: set[DimOf] = set()  # Dims seen to change, which later captures keep symbolic.
        self._numbers: dict[str, set[Real]] = {}  # The values seen of each Python number in the batch.
        self._refusals: weakref.WeakKeyDictionary[CachedStep, str] = weakref.WeakKeyDictionary()

    def empty_for(self, model: nn.Module) -> "StepCache":
        """Returns an empty cache with the same plan, for a copy of the model."""
        return StepCache(model, self._options, self._fixed, self._device)

    def find(self, batch: Batch, training: bool) -> tuple[CachedStep, Bindings]:
        """Returns the step for this call, and the values of its symbolic sizes.

        It checks all that a step took as fixed, so any change to that leads to a new capture.
        """
        kind = self._kind(batch, training)
        for cached in reversed(self._steps):
            if cached.kind != kind or not (
                cached.snapshot.is_current() and cached.global_guards.is_current()
            ):
                continue
            if (sizes := cached.trace.bind(batch)) is not None:
                self._steps.remove(cached)
                self._steps.append(cached)
                return cached, sizes
            self._varying.update(
                (name, dim)
                for name, shape in cached.shapes.items()
                for dim, size in enumerate(shape)
                if size != batch.tensors[name].shape[dim]
            )
        self._check_parameters()
        self._warn_of_changing_numbers(batch)
        if sum(each.kind == kind and bool(each.trace.readings) for each in self._steps) == _WARN_AT_VALUES:
            warnings.warn(
                "The model reads values of the batch into Python, and each new answer costs a capture. "
                "Keep that choice inside tensors, or make the batches alike.",
                stacklevel=1,
            )
        request = Request(training=training, device=self._device, varying=frozenset(self._varying))
        step = compile_step(self._model, batch, self._options, request, self._fixed)
        return self.add(step, batch, request.training), step.trace.program.sizes

    def find_backward(self, evaluation: CachedStep, batch: Batch) -> tuple[CachedStep, Bindings] | str:
        """Returns the training step for a call that `evaluation` runs, or the reason why there is none."""
        if evaluation not in self._refusals:
            try:
                return self.find(batch, True)
            except MeshwrightError as error:
                self._refusals[evaluation] = str(error)
        return self._refusals[evaluation]

    def demand(self, batch_size: int) -> Demand | None:
        """Returns the rows needed by the step that is likeliest to get a batch of this size, if any."""
        return next((each.demand for each in reversed(self._steps) if each.demand.suits(batch_size)), None)

    def _warn_of_changing_numbers(self, batch: Batch) -> None:
        """Warns once of each Python number in the batch that keeps changing, and so costs captures."""

        def note(name: str, leaf: object) -> None:
            if (
                isinstance(leaf, Real)
                and len(seen := self._numbers.setdefault(name, set())) < _WARN_AT_VALUES
            ):
                seen.add(leaf)
                if len(seen) == _WARN_AT_VALUES:
                    warnings.warn(
                        f"Each new value of the number {name!r} in the batch costs a capture of the model. "
                        "Pass it as a tensor.",
                        stacklevel=1,
                    )

        map_nested(note, {**dict(zip(batch.names, batch.args)), **batch.kwargs})

    def add(self, step: Step, batch: Batch, training: bool) -> CachedStep:
        """Caches a compiled step, and returns its entry. A full cache drops the least recently used."""
        model, trace = self._model, step.trace
        for container, key in trace.stashes:
            advice = f"A parallel model does not keep the tensor that forward leaves in {key!r}. Return it."
            if not isinstance(container.get(key), Withheld):
                container[key] = Withheld.make(advice, (), torch.float32)
        self._tensors = {**dict(model.named_parameters()), **dict(model.named_buffers())}
        constants = {Role.CONSTANT.key(name): tensor for name, tensor in step.constants.items()}
        cached = CachedStep(
            kind=self._kind(batch, training),
            snapshot=Snapshot(model),
            global_guards=GlobalGuards(model),
            trace=trace,
            executable=executable_for(step, self._options.mesh),
            trained=frozenset(port.name for port in step.ports(Role.GRADIENT)),
            state=self._tensors | constants,
            shapes={name: tensor.shape for name, tensor in batch.tensors.items()},
            fingerprint=checksum(
                format_program(step.network.program) + _collectives_text(step), constants.values()
            ),
            is_random=any(op.draws for op in step.ops),
            writes=bool(step.ports(Role.UPDATE)),
            returned=frozenset(port.name for port in step.ports(Role.OUTPUT)),
            demand=Demand.of(step),
            read_on_host=frozenset(port.name for port in step.ports(Role.HOST)),
        )
        self._steps = [*self._steps[1 - _MAX_STEPS :], cached]
        return cached

    def _kind(self, batch: Batch, training: bool) -> Hashable:
        """Returns what two calls must have in common to share a step, apart from its guards."""
        device = self._device.type
        autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        tensors = [(tensor.requires_grad, tensor.dtype) for tensor in self._tensors.values()]
        return batch.signature, training, autocast, torch.get_default_dtype(), tuple(tensors)

    def _check_parameters(self) -> None:
        """Raises if the model's parameters are no longer those that were sharded."""
        now = dict(self._model.named_parameters())
        for name in now.keys() | self._fixed.storage.keys():
            if name not in self._fixed.storage or now.get(name) is not self._tensors.get(name):
                raise UsageError(
                    f"Parameter {name} was added, removed or replaced after mw.parallelize. "
                    "Change the model first, and parallelize it last."
                )


def _collectives_text(step: Step) -> str:
    """Describes the step's reshards in order, for its fingerprint."""
    return repr([(op.name, op["axes"], len(op.inputs)) for op in step.ops if isinstance(op.target, Reshard)])
