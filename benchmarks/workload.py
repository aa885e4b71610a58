"""The Llama that the gloo benchmarks train."""

from typing import NamedTuple

import torch
import transformers

HEAD_SIZE = 64

Batch = dict[str, torch.Tensor]


class Shape(NamedTuple):
    hidden: int
    length: int
    batch: int
    layers: int = 4
    vocabulary: int = 8192
    has_biases: bool = False

    def __str__(self) -> str:
        return f"hidden {self.hidden}, length {self.length}, batch {self.batch}"

    def model(self) -> torch.nn.Module:
        """The same weights on every call."""
        config = transformers.LlamaConfig(
            vocab_size=self.vocabulary,
            hidden_size=self.hidden,
            intermediate_size=self.hidden * 11 // 4,
            num_hidden_layers=self.layers,
            num_attention_heads=self.hidden // HEAD_SIZE,
            attention_bias=self.has_biases,
            mlp_bias=self.has_biases,
            use_cache=False,
        )
        torch.manual_seed(0)
        return transformers.LlamaForCausalLM(config).train()

    def tokens(self) -> Batch:
        generator = torch.Generator().manual_seed(0)
        ids = torch.randint(self.vocabulary, (self.batch, self.length), generator=generator)
        return {"input_ids": ids, "labels": ids.clone()}


SHAPES = {
    "compute": Shape(512, 128, 8),
    "weights": Shape(1024, 16, 2),
    "activations": Shape(256, 512, 8),
}
STEP_SHAPES = (SHAPES["compute"], SHAPES["weights"])
TINY = Shape(128, 32, 8, layers=2, vocabulary=256)
