"""Saving and gathering a model leave the GPUs as they were."""

import gc
import threading
from unittest import mock

import torch
from torch import nn

import meshwright as mw

WIDTH, LAYERS = 64, 8


def build():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))
    model.register_buffer("count", torch.ones(3))
    return model


def sharded():
    return mw.parallelize(build(), (torch.randn(4, WIDTH),), mesh=mw.Mesh(fsdp=2), search=False)


def gpus_touched_in_the_background(folder):
    model, touched = sharded(), []

    def noting(function):
        def noted(*args, **kwargs):
            if threading.current_thread() is not threading.main_thread():
                touched.append(function.__name__)
            return function(*args, **kwargs)

        return noted

    names = "current_stream", "synchronize", "current_device"
    with mock.patch.multiple(torch.cuda, **{name: noting(getattr(torch.cuda, name)) for name in names}):
        mw.save_in_background(folder, model, None).result()
    for parameter in model.parameters():
        parameter.detach().zero_()
    mw.load(folder, model, None)
    torch.testing.assert_close(mw.full_state_dict(model), dict(build().state_dict()), rtol=0, atol=0)
    return touched


def test_a_save_in_the_background_touches_no_gpu(rig, tmp_path):
    assert rig(2).run(gpus_touched_in_the_background, tmp_path / "run") == [[], []]


def weights_on_the_gpu_while_gathering():
    model = sharded()
    gc.collect()  # What earlier tests left must not be freed meanwhile.
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    assert all(tensor.is_cpu for tensor in mw.full_state_dict(model).values())
    return (torch.cuda.max_memory_allocated() - before) / (4 * WIDTH * WIDTH)


def test_the_whole_model_passes_through_the_gpu_one_weight_at_a_time(rig):
    assert all(1 <= count <= 2 for count in rig(2).run(weights_on_the_gpu_while_gathering))
