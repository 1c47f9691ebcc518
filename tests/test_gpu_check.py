"""The script behind `make gpu-check`, run CPU against CPU at a tiny size."""

from unittest import mock

import numpy as np
import pytest
import torch

import gpu_check


@pytest.mark.skipif(torch.cuda.is_available(), reason="this process can no longer be kept from the GPU")
def test_the_cpu_agrees_with_itself_and_each_check_can_fail(capsys):
    with mock.patch.object(gpu_check, "report", wraps=gpu_check.report) as report:
        assert gpu_check.main(["--device", "cpu", "--size", "tiny"]) == 0
    assert "XGBoost: skipped" in capsys.readouterr().out
    (results,) = report.call_args.args
    for title, name, _, _ in gpu_check.CHECKS:
        values = results[name].values
        for wrong in (np.roll(values, 1, axis=0), values * np.nan):
            assert not gpu_check.report(results | {name: results[name]._replace(values=wrong)})
            assert any(line.startswith(title) and "FAILED" in line for line in capsys.readouterr().out.splitlines())


def test_it_says_when_there_is_no_gpu(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert gpu_check.main([]) == 2
    assert "There is no GPU" in capsys.readouterr().out
