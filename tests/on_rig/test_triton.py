"""Inductor's GPU code for a Llama: its values under Triton's interpreter, and its build for an H100."""

from pathlib import Path

from tests.gpu.twins import Case, train


def kernels_of_a_correct_step():
    from tests.rig.inductor import launched_files

    launched_files.clear()
    train(Case("shallow llama", options={"compile": "auto"}, is_brief=True))
    return [Path(file).read_text() for file in launched_files]


def test_a_llamas_kernels_are_right_in_fp32_and_compile_for_sm_90(rig, monkeypatch, tmp_path):
    from tests.rig.sm90 import compiled_for_h100

    (sources,) = rig(1).run(kernels_of_a_correct_step)
    for function in ("libdevice.rsqrt", "tl.sigmoid"):  # The norms, and the activation's backward.
        assert any(function in source for source in sources), function
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    for forms in map(compiled_for_h100, sources):
        assert ".target sm_90" in forms["ptx"] and forms["cubin"].startswith(b"\x7fELF")
