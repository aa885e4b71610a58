"""What the host works out of a mask's recipe, against the mask itself."""

import itertools

import pytest
import torch
from torch import nn

import meshwright as mw
from meshwright.capture.batch import Batch
from meshwright.capture.trace import Request
from meshwright.compiler.compile import compile_step
from meshwright.decompositions.graph import run_ops
from meshwright.ir.program import Role, live_ops
from meshwright.ir.sizes import evaluate
from meshwright.kernels.attention import spans, tiles
from meshwright.kernels.attention.mask_form import MaskForm, mask_form
from meshwright.kernels.attention.masks import MaskRecipe
from meshwright.kernels.attention.sdpa import attention
from tests.models import Lambda, llama, randomised
from tests.sharding.test_sequence import MASKS, Attend, method, mistral, packed, ring, tagged  # noqa: F401

CPU, LENGTH = torch.device("cpu"), 12


def ones(q):
    return torch.ones(q.shape[0], q.shape[0], dtype=torch.bool)


# From the queries' positions, the keys', and a tag for each key.
RULES = {
    "padding": lambda q, k, t: t > 0,
    "padded queries": lambda q, k, t: (t.mT > 0) & (k <= q),
    "causal padding": lambda q, k, t: (k <= q) * (t > 0),
    "documents": lambda q, k, t: t == t.mT,
    "causal documents": lambda q, k, t: (t == t.mT) & (q >= k),
    "documents in a window": lambda q, k, t: (t == t.mT) & ~(k > q) & (q - k < 3),
    "ordered by tag": lambda q, k, t: t.mT > t,
    "a band": lambda q, k, t: ones(q).tril(2).triu(-1) & (t < 3),
    "a prefix": lambda q, k, t: (k <= q) | (t == 0),
    "images": lambda q, k, t: (k <= q) | ((t == t.mT) & (t > 0)),
    "later keys": lambda q, k, t: (k + 1 - q >= t.mT) & (t >= 0),
}
BUILT = {
    "every other": lambda q, k, t: ((q - k) % 2 == 0) & (t > 0),
    "near": lambda q, k, t: (q - k).abs() <= t,
    "wrapping around": lambda q, k, t: q.to(torch.uint8) - k.to(torch.uint8) < t + 100,
}


def recipe_for(rule):
    """A function from tags to the parts, and the recipe, as capture finds them."""

    def forward(self, x, tags):
        steps, x = torch.arange(x.shape[2]), x * self.scale
        return nn.functional.scaled_dot_product_attention(
            x, x, x, rule(steps[:, None], steps, tags[:, None, None])
        ).sum()

    model = Lambda(forward, scale=torch.ones(()))
    batch = torch.randn(2, 1, LENGTH, 4), torch.zeros(2, LENGTH).long()
    options = mw.plan(model, batch, mesh=mw.Mesh(dp=1), passes=[], search=False).options
    program = compile_step(model, Batch.of_example(model, batch), options, Request()).trace.program
    (op,) = (op for op in program.forward if op.target is attention)

    def parts(tags):
        known = {port.value: tags for port in program.ports(Role.BATCH)}
        run_ops(live_ops(program.forward, set(op["parts"])), known, lambda x: evaluate(x, program.sizes))
        return [known[part] for part in op["parts"]]

    return parts, op["recipe"]


def mask_of(form, edges):
    """The mask that a form stands for, if it needs none."""
    steps = torch.arange(LENGTH)
    behind, mask = steps[:, None] - steps, torch.ones(2, 1, LENGTH, LENGTH, dtype=torch.bool)
    if form.documents:
        edges = edges.flatten()[: form.documents + 1]
        assert form.longest == edges.diff().max()
        numbers = torch.bucketize(torch.arange(2 * LENGTH), edges, right=True).view(2, 1, 1, LENGTH)
        mask = numbers == numbers.mT
    return mask & ((behind >= 0) | (not form.is_causal)) & (behind < (form.window or LENGTH))


def some_tags():
    for _ in range(8):
        tags = torch.randint(3, (2, LENGTH))
        yield from (tags, tags.sort().values, tags.sort(descending=True).values)
    yield from (torch.full((2, LENGTH), number) for number in (0, 1))


@pytest.mark.parametrize("name", RULES | BUILT)
def test_forms_and_tiles_agree_with_the_mask(name, monkeypatch):
    rule, steps = (RULES | BUILT)[name], torch.arange(LENGTH)
    parts_of, recipe = recipe_for(rule)
    monkeypatch.setattr(tiles, "MASK_TILE", 2)
    monkeypatch.setattr(spans, "_STRIP_ELEMENTS", 5 * LENGTH)
    for tags in some_tags():
        mask = rule(steps[:, None], steps, tags[:, None, None]).expand(2, 1, LENGTH, LENGTH)
        parts = parts_of(tags)
        with monkeypatch.context() as patch:
            if name in RULES:
                patch.delattr(MaskRecipe, "tile")  # No mask is built.
            found = mask_form(2, LENGTH, LENGTH, CPU, parts=parts, recipe=recipe)
            table, *_ = tiles.tile_forms(parts, recipe, 2, LENGTH, 4, True, CPU)
        for form, edges in (found, mask_form(2, LENGTH, LENGTH, CPU, mask=mask)):
            form = MaskForm.of(form)
            shown = mask_of(form, edges)
            assert torch.equal(mask & shown if form.is_masked and not form.documents else shown, mask)
        runs = list(enumerate(tiles.all_tile_runs(LENGTH, 4, recipe, True)))
        for (i, queries), (j, keys) in itertools.product(runs, runs):
            tile = mask[:, :, queries][..., keys]
            wanted = {"NOTHING": False, "ALL": True, "CAUSAL": torch.ones_like(tile).tril(), "SOME": tile}
            assert (tile == wanted[tiles.Shown(int(table[i, j])).name]).all()


@pytest.mark.parametrize(
    ("name", "tags", "form"),
    [
        ("padding", [1] * 12, MaskForm(False, False)),
        ("causal padding", [1] * 12, MaskForm(True, False)),
        ("causal padding", [1] * 9 + [0] * 3, MaskForm(True, True)),
        ("documents", [4] * 5 + [2] * 7, MaskForm(False, True, 4, 7)),
        ("causal documents", [0] * 12, MaskForm(True, False)),
        ("documents in a window", [0] * 8 + [1] * 4, MaskForm(True, True, 4, 8, 3)),
        ("images", [0] * 12, MaskForm(True, False)),
    ],
)
def test_the_fastest_form_is_found(name, tags, form):
    parts_of, recipe = recipe_for(RULES[name])
    found, _ = mask_form(2, LENGTH, LENGTH, CPU, parts=parts_of(torch.tensor([tags] * 2)), recipe=recipe)
    assert MaskForm.of(found) == form


def test_tiles_between_documents_are_skipped():
    parts_of, recipe = recipe_for(RULES["causal documents"])
    parts = parts_of(torch.tensor([[0] * 6 + [1] * 4 + [2] * 2] * 2))
    table, *_ = tiles.tile_forms(parts, recipe, 2, LENGTH, 4, True, CPU)
    assert table[:4, :4].tolist() == [[2, 0, 0, 0], [1, 2, 0, 0], [0, 0, 2, 0], [0, 0, 3, 3]]


def verified(model, batch, mesh, **options):
    return mw.verify(model, batch, mw.plan(model, batch, mesh=mw.Mesh(**mesh), search=False, **options))


@pytest.mark.parametrize("name", ["padding alone", "rows that see no key", "documents"])
def test_a_shared_sequence_with_its_tiles_from_the_host(method, name):  # noqa: F811
    assert verified(Attend(**MASKS[name]).double(), tagged(), {"dp": 3, "cp": 2})


@pytest.mark.parametrize("name", ["documents", "causal documents"])
def test_a_ring_builds_no_mask_for_packed_rows(ring, name, monkeypatch):  # noqa: F811
    monkeypatch.setattr(tiles, "MASK_TILE", 3)
    monkeypatch.delattr(MaskRecipe, "tile")
    assert verified(Attend(RULES[name]).double(), tagged(3, 29), {"cp": 3})


@pytest.mark.parametrize(
    ("build", "mesh", "options"),
    [
        (lambda: llama(layers=1, use_cache=False), {"dp": 3}, {"recompute": "full"}),
        (lambda: llama(use_cache=False, attention_dropout=0.2), {"pp": 2}, {"microbatches": 2}),
        (lambda: llama(layers=1, use_cache=False), {"cp": 2}, {}),
        (mistral, {"tp": 2}, {}),
    ],
    ids=["a rank with no rows", "dropout in a pipeline", "a shared sequence", "a window"],
)
def test_packed_rows_equal_one_device(build, mesh, options):
    assert verified(randomised(build()), packed(), mesh, **options)


def test_a_mask_that_the_weights_decide():
    def forward(self, x):
        x, steps = self.layer(x), torch.arange(x.shape[2])
        is_kept = x[:, :1, None, :, 0] > -0.5
        return nn.functional.scaled_dot_product_attention(x, x, x, is_kept & (steps <= steps[:, None])).sum()

    assert verified(Lambda(forward, layer=nn.Linear(4, 4)), (torch.randn(4, 2, 7, 4),), {"dp": 2})
