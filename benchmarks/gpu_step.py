"""Our step on one GPU beside the model's, eager and compiled, and beside the prediction. Weights are bf16."""

import json
from typing import NamedTuple

import click
import torch
import transformers

import meshwright as mw
from benchmarks import flags
from benchmarks.gpu_timing import (
    Outcome,
    compile_blocks,
    device_name,
    in_new_process,
    measure,
    profile_flag,
    ratios_of,
    step_of,
)
from benchmarks.tables import markdown
from benchmarks.timing import Result
from benchmarks.workload import Batch
from meshwright.cli.shapes import SHAPES


class Workload(NamedTuple):
    family: str  # The transformers class.
    config: dict[str, object]
    rows: int
    length: int  # Zero for images.
    is_padded: bool = False

    def shrunk(self) -> "Workload":
        sizes = {
            "num_hidden_layers": 1,
            "hidden_size": 64,
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
        }
        sizes |= {"intermediate_size": 128, "vocab_size": 256}
        return self._replace(config=self.config | sizes, rows=2, length=min(self.length, 16))

    def model(self) -> torch.nn.Module:
        config = transformers.AutoConfig.for_model(**self.config, use_cache=False)
        return getattr(transformers, self.family)(config).bfloat16().train()

    def batch(self) -> Batch:
        if not self.length:
            images = torch.randn(self.rows, 3, 224, 224, dtype=torch.bfloat16)
            return {"pixel_values": images, "labels": torch.randint(1000, (self.rows,))}
        ids = torch.randint(self.config.get("vocab_size", 30000), (self.rows, self.length))
        if not self.is_padded:
            return {"input_ids": ids, "labels": ids.clone()}
        mask = torch.arange(self.length) < torch.randint(self.length // 2, self.length, (self.rows, 1))
        return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


WORKLOADS = {
    "llama3-1b": Workload("LlamaForCausalLM", SHAPES["llama3-1b"], 4, 2048),
    "llama3-1b-padded": Workload("LlamaForCausalLM", SHAPES["llama3-1b"], 4, 2048, is_padded=True),
    "llama3-1b-short": Workload("LlamaForCausalLM", SHAPES["llama3-1b"], 1, 256),
    "gpt2-small": Workload("GPT2LMHeadModel", SHAPES["gpt2-small"], 16, 1024),
    "bert-base-padded": Workload("BertForMaskedLM", SHAPES["bert-base"], 64, 512, is_padded=True),
    "vit-base": Workload("ViTForImageClassification", SHAPES["vit-base"], 256, 0),
}


PEERS = ("compiled", "eager")


def run(name: str, mode: str, steps: int, quick: bool, profile: bool) -> Outcome:
    """`mode` is "ours" or a peer."""
    torch.manual_seed(0)
    workload = WORKLOADS[name].shrunk() if quick else WORKLOADS[name]
    with torch.device("cuda"):
        model, batch = workload.model(), workload.batch()
    predicted = None
    if mode == "ours":
        model = mw.parallelize(model, batch, recompute="none", search=False, optimizer="fused_adamw")
        predicted = Result(model.plan.step_time, model.plan.peak_memory)
    elif mode == "compiled":
        compile_blocks(model)
    return measure(step_of(model, batch), steps, profile), predicted


@click.command(help=__doc__)
@flags.some_of("--models", WORKLOADS)
@flags.steps(10)
@flags.quick
@profile_flag
@flags.as_json
def main(models: list[str], steps: int, quick: bool, profile: bool, as_json: bool) -> None:
    if not torch.cuda.is_available():
        raise click.ClickException("This needs a CUDA GPU of 40 GB or more.")
    ratios = []
    for name in models:
        outcomes = {mode: in_new_process(run, name, mode, steps, quick, profile) for mode in ("ours", *PEERS)}
        ratios += ratios_of(name, outcomes.pop("ours"), outcomes)
    if as_json:
        click.echo(json.dumps([ratio.record() for ratio in ratios], indent=2))
    else:
        rows = ({"Model": ratio.case, **ratio.cells()} for ratio in ratios)
        click.echo(f"On {device_name()}\n\n{markdown(rows)}")


if __name__ == "__main__":
    main()
