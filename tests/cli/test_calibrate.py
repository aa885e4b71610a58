import json

import pytest

import meshwright as mw
from meshwright.cost.kernels import matmul_time


def test_calibration_writes_a_cluster_that_predicts_what_it_measured(start, tmp_path):
    process = start("cluster", "calibrate", "--nproc", 2, "--seconds", 1, "--out", "here.yaml", "--json")
    stdout, stderr = process.communicate()
    assert process.returncode == 0, stderr
    cluster = mw.Cluster.load(tmp_path / "here.yaml")
    assert len(cluster) == 2 and cluster == mw.Cluster.from_dict(json.loads(stdout))

    device = cluster.device(1)
    assert {timing.kernel for timing in device.timings} == {"matmul", "attention", "memory", "adamw", "sgd"}
    product = next(timing for timing in device.timings if timing.kernel == "matmul")
    assert matmul_time(device, product.dtype, *product.shape) == pytest.approx(product.seconds)
    assert {curve.op for curve in cluster.curves} == {
        "all_reduce",
        "all_gather",
        "reduce_scatter",
        "all_to_all",
    }
    for curve in cluster.curves:
        nbytes, seconds = curve.points[-1]
        assert cluster.collective_time(curve.op, nbytes, [0, 1]) == pytest.approx(seconds)


def test_a_bad_out_is_refused_before_measuring(cli):
    message = cli.error("cluster", "calibrate", "--out", "nowhere/here.yaml")
    assert "Choose another --out" in message and "Measuring" not in message
