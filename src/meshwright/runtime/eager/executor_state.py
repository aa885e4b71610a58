"""What the ops on a model's weights and activations need to know of the executor that runs the model."""

from dataclasses import dataclass

from meshwright.torch_internals import backward_id


@dataclass(eq=False)
class ExecutorState:
    """Every tensor that is computed from an eager call's inputs or weights refers to this."""

    draws_locally: bool  # Whether a random op draws only this rank's shard, as under `rng="local"`.
    has_loss_scale: bool
    per_rank: bool = False  # Whether each replica runs a batch of its own.
    depth: int = 0  # How many calls of the model are under way.
    checks_operands: bool = False  # Whether plain operands are compared between ranks. Sparse calls do so.
    stage: tuple[int, ...] = ()  # The pp ranks that hold the weight that was used last.
    # Set once forward has written to a weight, or backward has built a graph. No part can be compiled then.
    needs_whole_calls: bool = False
    ops: int = 0  # How many ops have run.

    @property
    def is_running(self) -> bool:
        """Whether the op at hand is part of the model's forward or backward."""
        return self.depth > 0 or backward_id() is not None
