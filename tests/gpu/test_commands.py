import json

import pytest
import torch
import transformers as hf

import meshwright as mw
from meshwright.cost.kernels import matmul_time


def finished(process):
    stdout, stderr = process.communicate()
    assert process.returncode == 0, stderr
    return json.loads(stdout)


def test_detect_describes_this_gpu(cli):
    cluster = mw.Cluster.from_dict(cli.json("cluster", "detect"))
    device, found = cluster.device(0), torch.cuda.get_device_properties(0)
    assert len(cluster) == torch.cuda.device_count()
    assert (device.type, device.cores) == ("gpu", found.multi_processor_count)
    assert device.memory == pytest.approx(found.total_memory, rel=0.01)


def test_calibration_times_the_gpu(start, tmp_path):
    finished(start("cluster", "calibrate", "--seconds", 1, "--out", "here.yaml", "--json"))
    device = mw.Cluster.load(tmp_path / "here.yaml").device(0)
    assert {timing.kernel for timing in device.timings} == {"matmul", "attention", "memory", "adamw", "sgd"}
    product = next(timing for timing in device.timings if timing.dtype == "bfloat16")
    assert matmul_time(device, product.dtype, *product.shape) == pytest.approx(product.seconds)


def test_two_ranks_train_as_one_does(cli, start, notes):
    run = ("train", "tiny-llama", "--data", notes, "--steps", 12)
    process = start(*run, "--nproc", 2, "--mesh", "fsdp=2", "--out", "tuned", "--json")
    alone = cli.json(*run)["losses"]
    losses = finished(process)["losses"]
    assert losses == pytest.approx(alone, rel=1e-3)
    assert losses[-1] < 0.7 * losses[0]
    ids = torch.tensor([list(notes.read_bytes()[:64])])
    assert hf.AutoModelForCausalLM.from_pretrained("tuned")(ids, labels=ids).loss < 1.1 * losses[-1]
