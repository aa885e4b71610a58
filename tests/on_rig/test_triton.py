"""Inductor's GPU code for a Llama: its values under Triton's interpreter, and its build for an H100."""

from pathlib import Path

from tests.gpu.twins import PADDED_STEP, Case, train
from tests.rig import counting


def kernels_of_a_correct_step():
    from tests.rig.inductor import launched_files

    launched_files.clear()
    with counting() as counts:
        train(Case("shallow llama", options={"compile": "auto"}, steps=PADDED_STEP))
    return list(counts.kernels), [Path(file).read_text() for file in launched_files]


def test_a_llamas_kernels_are_right_in_fp32_and_compile_for_sm_90(rig, monkeypatch, tmp_path):
    from tests.rig.sm90 import compiled_for_h100

    ((names, sources),) = rig(1).run(kernels_of_a_correct_step)
    assert any("rsqrt" in source for source in sources)
    assert any("silu_backward" in name for name in names) and not {"silu", "silu_backward"} & set(names)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    for forms in map(compiled_for_h100, sources):
        assert ".target sm_90" in forms["ptx"] and forms["cubin"].startswith(b"\x7fELF")
