"""The commands on log files, run as a user would."""

import csv
import io
import json
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch

import fe_fast
from fe_fast import cli
from fe_fast.cli import train as train_command
from fe_fast.cli.holdout import choose_holdout
from fe_fast.evaluation.scoring import evaluate
from fe_fast.models.loading import load_model

from .oscillators import DT, simulate_run, write_run

COLUMNS = ["--states", "x", "v", "--controls", "u"]
SMALL_MODEL = ["--n-basis", 3, "--hidden", 16]
RUNS = {f"k{k}": simulate_run(k, seed=k, noise=0.03) for k in (2, 3, 4, 5, 6)}


def run_command(*arguments):
    cli.main([str(argument) for argument in arguments])


@pytest.fixture
def get_json(capsys):
    def run_with_json(*arguments):
        capsys.readouterr()
        run_command(*arguments, "--json")
        return json.loads(capsys.readouterr().out, parse_constant=pytest.fail)

    return run_with_json


@pytest.fixture
def get_error(capsys):
    def run_failing(*arguments, code=1):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            run_command(*arguments, "--quiet")
        assert exit_info.value.code == code
        lines = capsys.readouterr().err.splitlines()
        assert code != 1 or len(lines) == 1
        return lines[-1] if lines else ""

    return run_failing


@pytest.fixture(scope="module")
def trained_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained")
    for name, run in RUNS.items():
        write_run(directory / "logs" / name / "run.csv", run)
    model = directory / "model"
    options = [*COLUMNS, *SMALL_MODEL, "--control-history", 1, "--horizon", 5, "--max-hold", "inf"]
    run_command("train", directory / "logs", *options, "--steps", 160, "-o", model, "--quiet")
    run_command("adapt", model, directory / "logs" / "k4", "--duration", 6, "-o", directory / "k4.json", "--quiet")
    return directory


@pytest.fixture(autouse=True)
def work_in_copy(trained_directory, tmp_path, monkeypatch):
    shutil.copytree(trained_directory, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def training_calls(monkeypatch):
    calls = []

    def record_call(*arguments, **options):
        calls.append(arguments)
        return fe_fast.train(*arguments, **options)

    monkeypatch.setattr(train_command, "train", record_call)
    return calls


def test_evaluate_needs_only_paths(get_json):
    actual = get_json("evaluate", "model", "logs", "--systems", "k4", "k2")
    expected = evaluate(load_model("model"), *map(list, zip(RUNS["k4"], RUNS["k2"], strict=True)), horizon=5)
    for method, errors in expected.errors.items():
        np.testing.assert_allclose(actual["errors"][method], errors, rtol=1e-3)
    assert actual["combined_errors"]["model"] < actual["combined_errors"]["no_change"] / 3
    assert (actual["state_names"], actual["training_systems"]) == (["x", "v"], ["k2"])


@torch.no_grad()
def test_adapt_and_predict_match_api(tmp_path):
    model, (states, times, controls) = load_model("model"), RUNS["k4"]
    coefficients, covariance = model.adapt(states[:61], times[:61], controls[:61], return_covariance=True)
    stored = json.loads((tmp_path / "k4.json").read_text())
    np.testing.assert_allclose(stored["coefficients"], coefficients, rtol=1e-3)

    run_command("predict", "model", "logs/k4", "-c", "k4.json", "--start", 7.2, "--horizon", 20, "-o", "out.csv")
    rows = slice(72, 93)
    mean, std = model.predict(states[72], times[rows], coefficients, controls[rows], covariance, controls[71:72])
    table = pd.read_csv("out.csv")
    assert list(table) == ["time", "x", "v", "x_std", "v_std"]
    np.testing.assert_allclose(table, np.column_stack([times[rows], mean, std]), rtol=1e-3, atol=1e-4)


@torch.no_grad()
def test_predict_from_planned_controls(tmp_path, get_json):
    (tmp_path / "plan.csv").write_text("time,u\n0,1\n0.25,-1\n0.5,0\n")
    actual = get_json("predict", "model", "plan.csv", "-c", "k4.json", "--initial-state", 0.5, -0.25)
    coefficients = json.loads((tmp_path / "k4.json").read_text())["coefficients"]
    expected = load_model("model").rollout([0.5, -0.25], DT * np.arange(6), coefficients, [[1], [1], [0], [-1], [-1]])
    np.testing.assert_allclose(actual["mean"], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ("time,u\n0,1\n,-1\n0.5,0\n", "plan.csv: 1 rows have controls but no time"),
        ("time,u\n0,1\n200,-1\n400,0\n", "ambiguous; pass --time-unit 's'"),
    ],
)
def test_invalid_plan_is_refused(plan, message, tmp_path, get_error):
    (tmp_path / "plan.csv").write_text(plan)
    assert message in get_error("predict", "model", "plan.csv", "-c", "k4.json", "--initial-state", 0, 0)


@pytest.mark.slow
def test_model_saved_from_python(tmp_path, get_json, get_error):
    model = fe_fast.NeuralODE([2, 8, 2])
    fe_fast.train(model, *RUNS["k4"][:2], progress=False, steps=2, loss="integral")
    model.save("node")
    assert "pass --states" in get_error("evaluate", "node", "logs")
    assert "no coefficients to adapt" in get_error("adapt", "node", "logs/k4")
    actual = get_json("predict", "node", "--states", "x", "v", "--initial-state", 1, 0, "--horizon", 3)
    np.testing.assert_allclose(actual["mean"], model.rollout([1.0, 0.0], DT * np.arange(4)).detach(), atol=1e-5)


@pytest.mark.slow
def test_held_out_system_is_not_trained_on(training_calls, get_json):
    result = get_json("train", "logs", *COLUMNS, *SMALL_MODEL, "--steps", 2, "-o", "new", "--held-out", "k3", "k6")
    assert [system["name"] for system in result["systems"]] == ["k3", "k6"]
    np.testing.assert_allclose(
        np.array(training_calls[0][1])[:, 0], [RUNS[name][0] for name in ("k2", "k4", "k5")], atol=1e-12
    )


@pytest.mark.parametrize(
    "path", ["logs/k2", *(pytest.param(path, marks=pytest.mark.slow) for path in ("logs", "logs/k2/run.csv"))]
)
def test_few_systems_hold_out_their_ends(path, tmp_path, training_calls, get_json):
    for name in "k4", "k5", "k6":
        shutil.rmtree(tmp_path / "logs" / name)
    result = get_json("train", path, *COLUMNS, "--model", "context", "--hidden", 8, "--steps", 2, "-o", "new")
    assert isinstance(load_model("new"), fe_fast.ContextODE)
    assert "say nothing about a new system" in result["note"]
    assert len(result["systems"]) == len(training_calls[0][1]) == 1 + (path == "logs")
    np.testing.assert_allclose(training_calls[0][1][0][0], RUNS["k2"][0][:120], atol=1e-12)
    assert result["systems"][0]["window_count"] == 150 - 119 - 10  # from the last row of training


def test_default_holdout_avoids_extreme_systems():
    for count in range(4, 40):
        holdout = choose_holdout([f"{index:02}" for index in range(count)], None)
        assert len(holdout.scored_systems) == round(count / 5) == count - len(holdout.training_systems)
        assert {"00", f"{count - 1:02}"} <= set(holdout.training_systems)


@pytest.mark.slow
def test_resume_gives_same_model(tmp_path, monkeypatch, get_error):
    command = ["train", "logs", *COLUMNS, *SMALL_MODEL, "--steps", 12, "-o"]
    run_command(*command, "whole")
    step_counts = []

    def interrupt_once(step_count, loss):
        step_counts.append(step_count)
        if len(step_counts) == 7:
            raise KeyboardInterrupt

    monkeypatch.setattr(train_command, "train", lambda *a, **k: fe_fast.train(*a, **k, callback=interrupt_once))
    assert "--resume" in get_error(*command, "parts", code=130)
    assert not (tmp_path / "parts").exists()
    assert "holds an unfinished training" in get_error(*command, "parts")
    run_command(*command, "parts", "--resume")
    assert step_counts[7] == 7
    assert (tmp_path / "parts").read_bytes() == (tmp_path / "whole").read_bytes()
    assert not (tmp_path / "parts.checkpoint").exists()


@pytest.mark.parametrize(
    "command",
    [
        ["train", "logs", *COLUMNS, "-o"],
        ["train", "logs", *COLUMNS, "-o", "new", "--figure"],
        ["evaluate", "model", "logs", "--figure"],
        ["adapt", "model", "logs/k4", "-o"],
        ["predict", "model", "logs/k4", "-c", "k4.json", "-o"],
    ],
)
def test_existing_output_is_kept(command, tmp_path, get_error):
    (tmp_path / "out.png").write_text("earlier")
    assert "pass --overwrite" in get_error(*command, "out.png")
    assert "not a writable directory" in get_error(*command, "out.png/inner.png")
    assert (tmp_path / "out.png").read_text() == "earlier"


@pytest.mark.slow
def test_export_is_registered(tmp_path):
    run_command("export", "model", "--out", "generated")
    assert "plant_step" in (tmp_path / "generated" / "plant.h").read_text()


def test_coefficients_of_another_model_are_refused(get_error):
    model = load_model("model")
    model.save("copy")
    run_command("predict", "copy", "logs/k4", "-c", "k4.json", "--horizon", 1)
    model.net.weight.data *= 1.001
    model.save("copy")
    assert "belongs to another model" in get_error("predict", "copy", "logs/k4", "-c", "k4.json")


@pytest.mark.parametrize(
    "change", [{"coefficients": [1, 2]}, {"coefficients": [[1, 2, float("nan")]]}, {"covariance": "x"}, {"version": 2}]
)
def test_invalid_coefficients_are_refused(change, tmp_path, get_error):
    path = tmp_path / "k4.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert "error: k4.json is " in get_error("predict", "model", "logs/k4", "-c", "k4.json")


def test_swapped_columns_fail_strict_mode(tmp_path, get_error):
    write_run(tmp_path / "swapped.csv", RUNS["k4"], columns=("v", "x", "u"))
    assert "with x and v exchanged" in get_error("adapt", "model", "swapped.csv", "--strict", code=3)
    get_error("evaluate", "model", "swapped.csv", "--strict", code=3)
    run_command("adapt", "model", "swapped.csv", "--strict", "--states", "v", "x")


def test_column_names_stay_text(tmp_path, capsys):
    names = ["=1+1", '@a,"b"']
    write_run(tmp_path / "named.csv", RUNS["k4"], columns=(*names, "u"))
    run_command("predict", "model", "named.csv", "-c", "k4.json", "--horizon", 1, "--states", *names)
    header = next(csv.reader(io.StringIO(capsys.readouterr().out)))
    assert header == ["time", "'=1+1", '\'@a,"b"', "'=1+1_std", '\'@a,"b"_std']


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train logs --states x speed -o new", "no column 'speed'"),
        ("train missing --states x -o new", "missing: no such file"),
        ("train logs --states x -o new --held-out k9", "there is no system 'k9'"),
        ("train logs --states x -o new --held-out k2 k3 k4 k5 k6", "leaves none to train on"),
        ("train logs --states x -o new --horizon 500", "system 'k4' is too short to evaluate"),
        ("train logs --states x -o logs/k2 --overwrite", "not a regular file"),
        ("evaluate k4.json logs", "not a model saved by fe_fast"),
        ("evaluate model logs --states x", "--states must name 2 columns"),
        ("adapt model logs/k4 -o model --overwrite", "also an input"),
        ("adapt model logs/k4 k4.json", "k4.json"),
        ("adapt model logs/k4 --duration 0.01", "shorter than one step"),
        ("predict model logs/k4", "pass --coefficients"),
        ("predict model logs -c k4.json", "holds 5 runs"),
        ("predict model logs/k4 -c model", "not a file from fe-fast adapt"),
        ("predict model logs/k4 -c k4.json --start 99", "at the end"),
        ("predict model logs/k4 -c k4.json --horizon 150", "exceeds the 149 steps"),
        ("predict model -c k4.json --initial-state 1 2", "needs a LOG with ['u']"),
    ],
)
def test_error_is_one_line(command, message, tmp_path, get_error):
    files = set(tmp_path.rglob("*"))
    assert message in get_error(*command.split())
    assert set(tmp_path.rglob("*")) == files


def test_error_names_system_and_column(tmp_path, get_error):
    states, times, controls = RUNS["k5"]
    write_run(tmp_path / "logs" / "k5" / "run.csv", (states * [1, 1e4], times, controls))
    assert get_error("evaluate", "model", "logs").endswith("system 3 is 'k5'; column 1 is 'v'")


@pytest.mark.slow
def test_wrapped_angle_is_detected_and_remembered(tmp_path, get_error):
    times = DT * np.arange(100)
    states = np.column_stack([(2 * times + np.sin(times)) % (2 * np.pi), 2 + np.cos(times)])
    write_run(tmp_path / "radians.csv", (states, times, 0 * times))
    run_command("train", "radians.csv", "--states", "x", "v", *SMALL_MODEL, "--steps", 2, "-o", "new")
    model = load_model("new")
    assert (model.config["angles"], model.log_format["angles"]) == ([0], ["x"])
    write_run(tmp_path / "degrees.csv", (np.degrees(states), times, 0 * times))
    assert "angle 'x' is in degrees" in get_error("adapt", "new", "degrees.csv")


@pytest.mark.slow
def test_train_under_torchrun(tmp_path):
    command = ["train", "logs", *COLUMNS, *map(str, SMALL_MODEL), "--steps", "10", "--json"]
    command += ["--learning-rate", "0.01", "-o"]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    arguments = [*launcher, "--nproc-per-node", "2", "-m", "fe_fast", *command, "shared"]
    result = subprocess.run(arguments, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["steps"] == 10
    run_command(*command, "single")
    torch.testing.assert_close(load_model("shared").net.weight, load_model("single").net.weight, atol=2e-2, rtol=0)
    assert not list(tmp_path.glob("*.checkpoint"))


@pytest.mark.slow
def test_ground_robot_demo(tmp_path, capsys):
    run_command("demo", "ground-robot", "--steps", 300)
    output = capsys.readouterr().out
    assert output.count("$ fe-fast ") == 4
    assert "The model beats linear ARX at step 10" in output
    assert (tmp_path / "ground_robot" / "evaluation.png").exists()
    assert pd.read_csv("ground_robot/prediction.csv").shape == (21, 7)
    with pytest.raises(SystemExit):
        run_command("demo", "ground-robot")
    assert "pass --overwrite" in capsys.readouterr().err
