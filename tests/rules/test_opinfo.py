"""PyTorch's own samples, through capture and every split. `python -m benchmarks.opinfo` runs them all."""

import pytest

from benchmarks import opinfo

NAMES = [
    *("masked_scatter", "std_mean", "native_batch_norm", "cdist", "fft.rfft"),
    *(f"nn.functional.{name}" for name in ("conv2d", "conv_transpose1d", "embedding_bag", "instance_norm")),
    *(f"nn.functional.{name}" for name in ("grid_sample", "interpolate.bilinear", "adaptive_avg_pool2d")),
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", NAMES)
def test_samples_equal_eager_results_whole_and_split(name):
    (info,) = (info for info in opinfo.op_db if info.full_name == name)
    outcomes = [opinfo.check_sample(info, sample) for sample in opinfo.samples(info, 3)]
    assert sum(outcome.splits for outcome in outcomes) > 0
    assert not any(outcome.unruled for outcome in outcomes)
