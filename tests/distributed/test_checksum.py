import torch

from meshwright.distributed.checksums import checksum


def test_a_large_tensor_shows_one_changed_element_and_swapped_rows():
    x = torch.eye(1001, dtype=torch.bfloat16)
    changed, before = x.clone(), x.clone()
    changed[-1, -2] = -0.0
    step_cache = [x, changed, x.flip(0), x[[1, 0, *range(2, 1001)]]]
    assert len({checksum("", [variant]) for variant in step_cache}) == len(step_cache)
    assert checksum("", [x.T]) == checksum("", [x]) and torch.equal(x, before)
