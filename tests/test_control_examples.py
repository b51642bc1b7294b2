"""The iLQR example, run as a user would."""

import re
import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.slow
def test_ilqr_online_updates_reduce_tracking_error(tmp_path, monkeypatch, capsys):
    figure = tmp_path / "ilqr.png"
    monkeypatch.setattr(sys, "argv", ["ilqr.py", "--out", str(figure), "--steps", "300", "--ticks", "160"])
    runpy.run_path(str(EXAMPLES / "ilqr.py"), run_name="__main__")
    online, fixed = map(float, re.findall(r"RMS error (\S+)", capsys.readouterr().out))
    assert online < fixed / 2
    assert figure.exists()
