"""A call that needs all ranks, and is made on only some, is an error that names it."""

import re

import pytest
import torch

import meshwright as mw
from meshwright.errors import UsageError
from tests.eager.subjects import X, is_first, three_four

ALONE = {
    "mw.save": lambda model, path: mw.save(path, model, None),
    "mw.export": lambda model, path: mw.export(path, model),
    "mw.full_state_dict": lambda model, path: mw.full_state_dict(model),
    "mw.clip_grad_norm_": lambda model, path: mw.clip_grad_norm_(model, 1),
    "norm of weight": lambda model, path: model.weight.norm().item(),
    "sum of weight.grad": lambda model, path: model.weight.grad.sum(),
    "select of weight": lambda model, path: model.weight[0],
    "tolist of weight": lambda model, path: model.weight.tolist(),
}


def alone(path):
    model, w = three_four()
    for name, call in ALONE.items():
        with pytest.raises(UsageError) as raised:
            call(model, path) if is_first() else model(X)
        line = f"test_calls.py:{call.__code__.co_firstlineno}"
        assert re.search(f"Rank 0: {name}.*{line}\n.*Rank 1: the model's forward", str(raised.value))
    loss = model(X).sum()
    with pytest.raises(UsageError, match="Rank 1: the model's backward"):
        w.norm() if is_first() else loss.backward()
    with pytest.raises(UsageError, match=r"Rank 1: norm of weight\.grad"):
        (w if is_first() else w.grad).norm()
    assert w.norm().item() == 5 and not path.exists()


def test_a_call_on_one_rank_is_named_on_all(two_ranks, tmp_path):
    two_ranks.run(alone, tmp_path / "saved")


def read_alone():
    model, w = three_four()
    norm, row = w.detach().norm(), w.detach()[1]
    if is_first():
        assert (f"{norm:.1f}", repr(norm), (norm / torch.tensor(2)).item(), row.item()) == (
            "5.0",
            "tensor(5.)",
            2.5,
            4,
        )
        assert "rank 0's shard" in repr(w * 2)
    return model(X).sum().item()


def test_one_rank_may_read_what_all_have_computed(two_ranks):
    assert two_ranks.run(read_alone) == [21, 21]
