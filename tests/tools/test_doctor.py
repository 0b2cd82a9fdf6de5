import pytest

from twinkle_kernels.backends.cpu import rope
from twinkle_kernels.samples import SAMPLES
from twinkle_mcore.cli import main

DOCTOR = ["doctor", "--device", "cpu", "--dtype", "fp32"]


def test_names_each_back_end_and_why(capsys, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)  # the kernels' tests set it
    main(DOCTOR)
    out = capsys.readouterr().out
    assert out.startswith("Device: cpu") and out.endswith("All checks passed.\n")
    assert all(f"ok     {op}: " in out for op in SAMPLES)
    assert "rope: cpu (" in out and "not triton: needs a CUDA device" in out


@pytest.mark.parametrize("rotate", [lambda x, *_: x.clone(), lambda *_: 1 / 0], ids=["wrong", "raises"])
def test_a_broken_op_fails_and_the_rest_are_still_checked(monkeypatch, capsys, rotate):
    monkeypatch.setattr(rope, "rotate", rotate)
    with pytest.raises(SystemExit) as exit:
        main(DOCTOR)
    out, error = capsys.readouterr()
    assert exit.value.code == 1 and "These failed: rope." in error
    assert "FAILED rope: cpu" in out and "ok     importing megatron-core" in out
