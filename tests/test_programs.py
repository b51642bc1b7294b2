"""The command, the examples and the docs' snippets, run as a user would."""

import re
import runpy
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import fe_fast
from fe_fast import cli
from fe_fast.backends import cpp
from fe_fast.backends.selection import TRITON

from .libraries import is_installed, load

ROOT = Path(__file__).parents[1]


def test_info(capsys):
    cli.main(["info"])
    assert re.search(rf"cpp +available \({cpp.list_instruction_sets()[0]}", capsys.readouterr().out)


def test_version(capsys):
    with pytest.raises(SystemExit):
        cli.main(["--version"])
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert capsys.readouterr().out.strip() == fe_fast.__version__ == project["version"]


def test_process_exits_without_warnings():
    script = (
        "import torch, fe_fast; fe_fast.GroupedMLP([2, 3], 4)(torch.ones(2)).sum().backward(); import torch._dynamo"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


def test_missing_cpp_kernels_warn_and_fall_back():
    block_import = f"import sys; sys.modules['fe_fast.backends._cpu_{cpp.list_instruction_sets()[0]}'] = None"
    script = f"{block_import}; import torch, fe_fast; print(fe_fast.GroupedMLP([2, 3], 4)(torch.ones(2)).shape)"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "installed without its C++ kernels" in result.stderr
    assert result.stdout.strip() == "torch.Size([3, 4])"


@pytest.mark.slow
def test_van_der_pol_demo_accuracy(tmp_path, capsys):
    cli.main(["demo", "van-der-pol", "--out", str(tmp_path)])
    inside, outside = map(float, re.search(r"\nFunction encoder +(\S+) +(\S+)", capsys.readouterr().out).groups())
    assert inside < 0.05
    assert outside < 0.2
    assert len(list(tmp_path.glob("*.png"))) == 5


@pytest.mark.parametrize("method", ["default", "notebook"])
def test_van_der_pol_demo_reduces_loss_and_draws_figures(tmp_path, capsys, method):
    cli.main(["demo", "van-der-pol", "--out", str(tmp_path), "--steps", "40", "--method", method, "--device", "cpu"])
    first_loss, last_loss = map(
        float, re.search(r"from a loss of (\S+) to (\S+)\.\n", capsys.readouterr().out).groups()
    )
    assert last_loss < first_loss
    assert len(list(tmp_path.glob("*.png"))) == 5


def test_multiple_shooting_demo(tmp_path):
    cli.main(["demo", "multiple-shooting", "--out", str(tmp_path), "--steps", "3"])
    assert (tmp_path / "shooting_comparison.png").exists()
    for name in "multiple_shooting.gif", "single_shooting.gif":
        with Image.open(tmp_path / name) as animation:
            assert animation.n_frames > 1


def run_example(monkeypatch, name, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


@pytest.mark.slow
def test_mppi_online_updates_reduce_tracking_error(tmp_path, monkeypatch, capsys):
    run_example(monkeypatch, "mppi.py", "--out", tmp_path / "mppi.png", "--steps", 400, "--ticks", 400)
    online, fixed = map(float, re.findall(r"RMS error (\S+)", capsys.readouterr().out))
    assert online < fixed / 2
    assert (tmp_path / "mppi.png").exists()


@pytest.fixture
def pendulum_logs(tmp_path):
    generator = np.random.default_rng(0)
    for build, run in np.ndindex(2, 2):
        time = generator.uniform(0.001, 0.003, 500).cumsum()
        phase = (3 + build) * time + run
        columns = {"pos_meas": np.sin(phase), "vel_meas": (3 + build) * np.cos(phase), "tau_meas": phase % 1}
        table = pd.DataFrame(
            {"time": time} | {f"{name}{link}": value for name, value in columns.items() for link in (2, 1)}
        )
        (tmp_path / f"build{build}").mkdir(exist_ok=True)
        table.to_csv(
            tmp_path / f"build{build}" / f"{run}.csv{'.gz' * run}",
            sep=",;"[build],
            encoding="utf-8-sig",
            index=bool(run),
        )
    return tmp_path


def test_pendulum_example(pendulum_logs, monkeypatch, capsys):
    path = pendulum_logs / "build0" / "0.csv"
    table = pd.read_csv(path).drop(range(100, 200))
    table.loc[4, "pos_meas1"] = np.nan
    table.to_csv(path.rename(path.with_suffix(".CSV")), index=False)
    figure = pendulum_logs / "figure.png"
    run_example(
        monkeypatch, "double_pendulum.py", pendulum_logs, "--held-out", "build1", "--steps", 20, "--out", figure
    )
    errors = [float(error) for error in re.findall(r": (\S+) rad", capsys.readouterr().out)]
    assert len(errors) == 3
    assert np.isfinite(errors).all()
    assert figure.exists()


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda table: table.drop(columns="tau_meas2"), "columns: 'time'"),
        (lambda table: table.astype(object).where(table != table.loc[4], "?"), "line 6: column 'time' holds"),
        (lambda table: table[:0], "no row has both a time and a value"),
    ],
)
def test_pendulum_example_names_invalid_file(pendulum_logs, monkeypatch, corrupt, message):
    path = pendulum_logs / "build0" / "0.csv"
    corrupt(pd.read_csv(path)).to_csv(path, index=False)
    with pytest.raises(SystemExit, match=rf"0\.csv.*{message}"):
        run_example(monkeypatch, "double_pendulum.py", pendulum_logs, "--held-out", "build1")


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))] if "```python" in page.read_text()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_snippets(page, tmp_path, monkeypatch):
    """A page's snippets run in order, in one scope. Their own assertions check their results."""
    source = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    for module in re.findall(r"^from ((?:FunctionEncoder|function_encoder|neuromancer)\S*)", source, re.MULTILINE):
        if not is_installed(library := module.partition(".")[0]):
            pytest.skip(f"{library} is not installed")
        load(module)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fe_fast.training.windows.STEPS", 300)
    scope = {}
    torch.manual_seed(0)
    exec(compile(source, page.name, "exec"), scope)
    if page.name == "README.md":
        expected = scope["simulate"](scope["van_der_pol"](1.3), torch.tensor([0.0, 2.0]), scope["times"])
        constant_error = (expected[0] - expected).square().mean()
        assert (scope["prediction"] - expected).square().mean() < constant_error / 5
    else:
        assert re.search(r"^assert ", source, re.MULTILINE), "the page's snippets check nothing"


def test_doc_links_exist():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        prose = re.sub(r"(`+).*?\1", "", page.read_text(), flags=re.DOTALL)
        for link in re.findall(r"\]\((?!https?:|#)([^)#]+)", prose):
            assert (page.parent / link).exists(), f"{page.name}: {link}"


@pytest.mark.skipif(bool(TRITON.unavailable_reason), reason="needs Triton")
@pytest.mark.parametrize(
    ("cases", "expected_layouts", "kernel_count"),
    [
        (["shoot"], {"register", "resident"}, 2),
        pytest.param(
            ["train-small", "features"], {"register", "resident", "streamed", "cholesky"}, 5, marks=pytest.mark.slow
        ),
    ],
    ids=["shoot", "features"],
)
def test_triton_kernels_compile_for_sm_90(monkeypatch, cases, expected_layouts, kernel_count):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    command = [sys.executable, "-m", "benchmarks.compile_kernels", *cases, "--targets", "90", "--first-tier"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    rows = [line.split(", ") for line in result.stdout.splitlines()[2:]]
    assert {candidate.partition("-")[0] for _, _, candidate, *_ in rows} == expected_layouts
    assert len({kernel for _, _, _, kernel, *_ in rows}) == kernel_count


@pytest.mark.skipif(bool(TRITON.unavailable_reason), reason="needs Triton")
@pytest.mark.parametrize(
    ("instruction", "version", "is_rejected"),
    [
        ("wgmma.mma_async.sync.aligned.m64n8k8.f32.tf32.tf32", "3.6.0", True),
        ("wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16", "3.9.0", True),
        ("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32", "3.9.0", True),
        ("wgmma.mma_async.sync.aligned.m64n32k16.f32.bf16.bf16", "3.7.1", True),
        ("wgmma.mma_async.sync.aligned.m64n32k16.f32.bf16.bf16", "3.9.0", False),
        ("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32", "3.7.1", False),
    ],
)
def test_rejected_instructions(instruction, version, is_rejected):
    from fe_fast.kernels.launch import find_rejected_instruction

    assert (find_rejected_instruction(f"add.f32 a, b, c;\n{instruction} d, e;", version) is not None) == is_rejected


def test_demo_rejects_unusable_device(capsys):
    with pytest.raises(SystemExit):
        cli.main(["demo", "van-der-pol", "--device", "cuda:99"])
    assert "--device: cannot use 'cuda:99'" in capsys.readouterr().err
