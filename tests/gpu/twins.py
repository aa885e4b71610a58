"""Trains a parallel model beside the unmodified one on a GPU. Any rank of any mesh can call `train`."""

import contextlib
import copy
import dataclasses
import itertools
import re
from collections.abc import Mapping

import torch
import transformers as hf
from torch.nn.attention import SDPBackend, sdpa_kernel

import meshwright as mw
from meshwright.distributed.rank import seeded
from meshwright.torch_internals import TorchDispatchMode
from meshwright.verification.verify import TOLERANCES
from tests import models

DEVICE = "cuda"
DTYPES = {None: torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Rows, length and padding of each step. The last leaves a second replica with no rows.
STEPS = ((4, 24, False), (5, 19, True), (1, 40, True))
RATE = 0.05

# Heads are wide enough for every fused kernel.
_ENCODER = {"hidden_size": 96, "num_hidden_layers": 2, "num_attention_heads": 6, "intermediate_size": 72}
_WORDS = {"vocab_size": models.VOCABULARY}
BUILDERS = {
    "llama": lambda p: models.llama(head_dim=32, attention_dropout=p),
    "gpt2": lambda p: hf.GPT2LMHeadModel(
        hf.GPT2Config(**_WORDS, n_embd=96, n_layer=2, n_head=6, attn_pdrop=p, resid_pdrop=p, embd_pdrop=p)
    ),
    "bert": lambda p: hf.BertForMaskedLM(
        hf.BertConfig(**_WORDS, **_ENCODER, attention_probs_dropout_prob=p, hidden_dropout_prob=p)
    ),
    "t5": lambda p: hf.T5ForConditionalGeneration(
        hf.T5Config(
            **_WORDS, d_model=32, d_kv=16, d_ff=72, num_layers=2, num_heads=6, dropout_rate=p,
            decoder_start_token_id=0, feed_forward_proj="gelu",
        )
    ),
    "vit": lambda p: hf.ViTForImageClassification(
        hf.ViTConfig(
            **_ENCODER, image_size=12, patch_size=4, num_labels=7, attention_probs_dropout_prob=p,
            hidden_dropout_prob=p,
        )
    ),
}  # fmt: skip
DEPTHS = {
    "shallow llama": lambda p: models.llama(layers=1, head_dim=32, attention_dropout=p),
    "deep llama": lambda p: models.llama(layers=4, head_dim=32, attention_dropout=p),
}
# Each token takes both experts, so that rounding cannot change its route.
EXPERTS = {
    "mixtral": lambda p: hf.MixtralForCausalLM(
        hf.MixtralConfig(
            **_WORDS, **_ENCODER, num_key_value_heads=2, num_local_experts=2, attention_dropout=p
        )
    )
}


@dataclasses.dataclass(frozen=True)
class Case:
    model: str
    mesh: Mapping = dataclasses.field(default_factory=lambda: {"dp": 1})
    options: Mapping = dataclasses.field(default_factory=dict)
    dropout: float = 0.0
    weights: torch.dtype = torch.float32
    autocast: torch.dtype | None = None
    is_brief: bool = False  # One padded step and no evaluation, since each of the others needs a capture.

    @property
    def steps(self):
        return STEPS[1:2] if self.is_brief else STEPS

    def build(self):
        torch.manual_seed(0)
        return models.randomised((BUILDERS | DEPTHS | EXPERTS)[self.model](self.dropout)).to(
            DEVICE, self.weights
        )

    def batch(self, *sizes):
        make = models.TRANSFORMERS[self.model][1] if self.model in BUILDERS else models.tokens
        return converted(make(*sizes), self.weights)

    def parallelize(self, model):
        hints = models.TRANSFORMERS[self.model][2] if "tp" in self.mesh and self.model in BUILDERS else None
        with self.casting():
            # Compiling takes many times as long as the rest of a case.
            options = {"hints": hints, "search": False, "compile": False, **self.options}
            return mw.parallelize(model, self.batch(*self.steps[0]), mesh=mw.Mesh(**self.mesh), **options)

    def casting(self):
        return torch.autocast(DEVICE, self.autocast, enabled=self.autocast is not None)

    @property
    def tolerance(self):
        dtypes = {self.weights, self.autocast, DTYPES[self.options.get("precision")]} - {None}
        return max(TOLERANCES[dtype] for dtype in dtypes)


def converted(batch, dtype):
    return {name: x.to(DEVICE, dtype if x.is_floating_point() else None) for name, x in batch.items()}


class SameDropout(TorchDispatchMode):
    """Drops in an eager model what a program with `rng="global"` would, from the generator as it is."""

    def __init__(self):
        super().__init__()
        self._seed, self._draws = int(torch.randint(1 << 62, ())), itertools.count()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is not torch.ops.aten.native_dropout.default:
            return func(*args, **kwargs or {})
        x, p, _ = args
        with seeded(x.device, self._seed, next(self._draws)):
            kept = x.new_empty(x.shape, dtype=torch.bool).bernoulli_(1 - p)
        return x * kept / (1 - p), kept


def assert_close(ours, theirs, tolerance):
    """As `mw.verify` judges: by norms, and nothing against less than a hundredth of the largest."""
    assert ours.keys() == theirs.keys()
    floor = max(float(x.detach().double().norm()) for x in theirs.values()) / 100
    for name, expected in theirs.items():
        found, expected = ours[name].detach().double(), expected.detach().double()
        assert found.shape == expected.shape and found.device == expected.device, name
        error = float((found - expected).norm()) / max(float(expected.norm()), floor)
        assert error <= tolerance, f"{name} differs by {error:.2g}"


def gradients(parallel):
    """Whole, under any plan: the weights trade places with them for a moment."""
    with torch.no_grad():
        weights = {name: p.detach().clone() for name, p in parallel.named_parameters() if p.grad is not None}
        for name in weights:
            parallel.get_parameter(name).copy_(parallel.get_parameter(name).grad)
        state = mw.full_state_dict(parallel)
        for name, weight in weights.items():
            parallel.get_parameter(name).copy_(weight)
    return {name: state[name].to(DEVICE) for name in weights}


def train(case):
    """Each step's loss, gradients and weights, and then the logits, against the model in fp32."""
    torch.backends.cudnn.allow_tf32 = False
    model = case.build()
    single, parallel = copy.deepcopy(model).float(), case.parallelize(model)
    optimizers = [torch.optim.SGD(each.parameters(), lr=RATE) for each in (parallel, single)]
    for step, sizes in enumerate(case.steps):
        batch = case.batch(*sizes)
        torch.manual_seed(step)
        with case.casting():
            loss = parallel(**batch).loss
        loss.backward()
        torch.manual_seed(step)
        with sdpa_kernel(SDPBackend.MATH), SameDropout() if case.dropout else contextlib.nullcontext():
            expected = single(**converted(batch, torch.float32)).loss
            expected.backward()
        assert_close({"loss": loss}, {"loss": expected}, case.tolerance)
        assert_close(gradients(parallel), {n: p.grad for n, p in single.named_parameters()}, case.tolerance)
        mw.clip_grad_norm_(parallel, 1.0)
        torch.nn.utils.clip_grad_norm_(single.parameters(), 1.0)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        weights = {name: x.to(DEVICE) for name, x in mw.full_state_dict(parallel).items()}
        assert_close(weights, single.state_dict(), case.tolerance)
        single.load_state_dict(weights)  # So that one step's rounding is not held against the next.
    if case.is_brief:
        return
    batch = case.batch(*STEPS[1])
    with torch.no_grad():
        with case.casting():
            logits = parallel.eval()(**batch).logits
        with sdpa_kernel(SDPBackend.MATH):
            expected = single.eval()(**converted(batch, torch.float32)).logits
    assert_close({"logits": logits}, {"logits": expected}, case.tolerance)


def slope_under_local_dropout(case):
    """The loss must fall along the gradient as fast as that says, which takes the same draws both ways."""
    parallel, batch = case.parallelize(case.build()), case.batch(*STEPS[1])

    def loss(seed=0):
        torch.manual_seed(seed)
        return parallel(**batch).loss

    assert loss(1) != loss()
    loss().backward()
    attending = [name for name, _ in parallel.named_parameters() if re.search("attn|[aA]ttention", name)]
    slope = float(
        torch.stack([x.norm() for name, x in gradients(parallel).items() if name in attending]).norm()
    )
    distance, losses = 5e-3, []
    for move in (distance, -2 * distance):
        with torch.no_grad():
            for parameter in map(parallel.get_parameter, attending):
                parameter.add_(parameter.grad, alpha=move / slope)
        losses.append(float(loss().detach()))
    assert abs((losses[0] - losses[1]) / (2 * distance) / slope - 1) < 5e-3
