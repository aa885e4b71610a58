import json

import pytest
import torch
import transformers as hf

import meshwright as mw
from meshwright.cli.models import find_model
from meshwright.cost.kernels import matmul_time


def test_detect_describes_this_gpu(cli):
    cluster = mw.Cluster.from_dict(cli.json("cluster", "detect"))
    device, found = cluster.device(0), torch.cuda.get_device_properties(0)
    assert len(cluster) == torch.cuda.device_count()
    assert (device.type, device.cores) == ("gpu", found.multi_processor_count)
    assert device.memory == pytest.approx(found.total_memory, rel=0.01)


def test_calibration_times_the_gpu(cli, tmp_path):
    cli.json("cluster", "calibrate", "--nproc", 1, "--seconds", 1, "--out", "here.yaml")
    device = mw.Cluster.load(tmp_path / "here.yaml").device(0)
    assert {timing.kernel for timing in device.timings} == {"matmul", "attention", "memory", "adamw", "sgd"}
    product = next(timing for timing in device.timings if timing.dtype == "bfloat16")
    assert matmul_time(device, product.dtype, *product.shape) == pytest.approx(product.seconds)


def test_the_readmes_job_runs_fused_and_trains_as_one_unfused_rank_does(cli, start, notes):
    find_model("tiny-llama", layers=1).build()[0].save_pretrained("model")
    run = ("train", "model", "--data", notes, "--steps", 8, "--batch", 4, "--seq", 32)
    process = start(*run, "--nproc", 2, "--out", "tuned", "--json")
    alone = cli.json(*run, "--no-compile")["losses"]
    stdout, stderr = process.communicate()
    assert process.returncode == 0 and "Compil" in stderr and "unfused" not in stderr, stderr
    losses = json.loads(stdout)["losses"]
    assert losses == pytest.approx(alone, rel=1e-3)
    assert losses[-1] < 0.8 * losses[0]
    ids = torch.tensor([list(notes.read_bytes()[:32])])
    assert hf.AutoModelForCausalLM.from_pretrained("tuned")(ids, labels=ids).loss < 1.1 * losses[-1]
