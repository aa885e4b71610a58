"""A step of transformers' `Trainer` with `mw.parallelize_trainer`, beside the same under DDP and FSDP2."""

import os
import tempfile

import click
import torch.distributed as dist
import transformers

import meshwright as mw
from benchmarks import flags, memory
from benchmarks.modes import ddp, fsdp2, own_rows
from benchmarks.ratios import Ratio, show
from benchmarks.timing import Effort, Trainer, check_losses, on_gloo_ranks, race
from benchmarks.workload import SHAPES, TINY, Shape

PEERS = {"DDP": ddp, "FSDP2": fsdp2}


class TrainerStep(Trainer):
    """Steps by the trainer's own methods: the loss and backward, clipping, and its fused AdamW.

    The peers are wrapped by hand, since one process can hold only one of Accelerate's setups.
    """

    def __init__(self, mode: str, shape: Shape, folder: str) -> None:
        memory.ignore_existing_tensors()
        self._batch = own_rows(shape.tokens())
        rows = [dict(zip(self._batch, row)) for row in zip(*self._batch.values())]
        arguments = transformers.TrainingArguments(
            folder, per_device_train_batch_size=len(rows), use_cpu=True, report_to=[]
        )
        self._trainer = trainer = transformers.Trainer(shape.model(), arguments, train_dataset=rows)
        if mode in PEERS:
            self.model, _ = PEERS[mode](trainer.model, shape.tokens())
        else:
            self.model = mw.parallelize_trainer(trainer).model_wrapped
        trainer.current_gradient_accumulation_steps = 1
        self._optimizer = trainer.create_optimizer()
        self._warm_up()

    def _update(self) -> float:
        (batch,), items = self._trainer.get_batch_samples(iter([dict(self._batch)]), 1, "cpu")
        loss = self._trainer.training_step(self.model, batch, items)
        self._trainer._clip_grad_norm(self.model)
        self._optimizer.step()
        return loss.item()


def compare(shapes: list[Shape], effort: Effort) -> list[Ratio]:
    os.environ["LOCAL_WORLD_SIZE"] = str(dist.get_world_size())
    ratios = []
    for shape in shapes:
        with tempfile.TemporaryDirectory() as folder:
            steps = {mode: TrainerStep(mode, shape, folder) for mode in ("ours", *PEERS)}
        check_losses(steps)
        results, ours = race(steps, effort), f"ours, {steps['ours'].model.plan.mesh}"
        ratios += [Ratio(str(shape), ours, peer, results["ours"], results[peer]) for peer in PEERS]
    return ratios


@click.command(help=__doc__)
@flags.rounds(2)
@flags.steps(3)
@flags.quick
@flags.as_json
def main(rounds: int, steps: int, quick: bool, as_json: bool) -> None:
    shapes, effort = ([TINY], Effort(1, 1)) if quick else (list(SHAPES.values()), Effort(rounds, steps))
    show(on_gloo_ranks(compare, shapes, effort), as_json)


if __name__ == "__main__":
    main()
