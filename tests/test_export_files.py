"""The names and files of `export_c` and `fe-fast export`."""

import argparse
import json
import re
import subprocess
from copy import deepcopy
from pathlib import Path

import pytest
import torch

import fe_fast
from fe_fast.cli import export as export_command
from fe_fast.export import export_c

from .compiled_plant import C_FLAGS, run_command
from .exported_models import get_model

_CPP_PROGRAM = """
#include <cstdio>
#include "int.h"
#include "int.h"
#include "sin.h"
int main() {
  static int_estimator estimator;
  float x[INT_STATE_DIM] = {3, -1, 0};
  if (int_init(&estimator, nullptr, 0.99) != INT_STATUS_OK) return 1;
  int_step(x, nullptr, estimator.coefficients, 0.125f, x);
  sin_step(x, nullptr, sin_default_coefficients, 0.125f, x);
  std::printf("[%.9g, %.9g, %.9g]", x[0], x[1], x[2]);
}
"""


def run_export(*arguments):
    parser = argparse.ArgumentParser()
    export_command.add_parser(parser.add_subparsers())
    options = parser.parse_args(["export", *map(str, arguments)])
    options.run(options, parser)


def test_cpp_program_links_two_models_named_like_keyword_and_libm(tmp_path):
    model, object_paths = get_model("context"), []
    for name in "int", "sin":
        _, source = export_c(model, tmp_path, name)
        object_paths.append(source.with_suffix(".o"))
        run_command("cc", *C_FLAGS, "-c", source, "-o", object_paths[-1])
    (tmp_path / "main.cpp").write_text(_CPP_PROGRAM)
    run_command("c++", "-std=c++11", *C_FLAGS[1:], tmp_path / "main.cpp", *object_paths, "-o", tmp_path / "main")
    expected = model.rollout([3.0, -1, 0], [0, 0.125, 0.25], model.prior.mean)[-1].float()
    torch.testing.assert_close(torch.tensor(json.loads(run_command(tmp_path / "main"))), expected)


def test_no_name_can_collide_with_internal_identifier(tmp_path):
    text = "".join(path.read_text() for path in export_c(get_model("physics_history"), tmp_path))
    identifiers = set(re.findall(r"\b[A-Za-z]\w*", re.sub(r"/\*.*?\*/", "", text, flags=re.DOTALL)))
    public = {name for name in identifiers if name.startswith(("plant_", "PLANT_"))}
    suffixes = tuple(name[len("plant") :] for name in public)
    assert "_step" in suffixes
    assert [name for name in identifiers - public if name.endswith(suffixes)] == []


@pytest.mark.parametrize(
    "name", ["", "../a", "/a", "a/b", "a b", "a;", "a\n", "1a", "_a", "a_", "a__b", "é", "a" * 65, "math", "String"]
)
def test_invalid_name_writes_nothing(name, tmp_path):
    with pytest.raises(ValueError, match="name"):
        export_c(get_model("context"), tmp_path / "output", name)
    assert list(tmp_path.iterdir()) == []


def test_column_names_and_paths_stay_text(tmp_path):
    model = deepcopy(get_model("physics_history"))
    states = ["*/ int injected; /*", "plant_x ??/\n#error injected\\", "é\r\0\u202e"]
    model.log_format = {"states": states, "controls": ["throttle", "*\\\n/ injected"]}
    header, source = export_c(model, tmp_path / 'a "*/ b', "robot")
    assert "injected" not in run_command("cc", *C_FLAGS, "-E", "-P", source)
    assert json.loads(re.search(r"columns of x: (.*)", header.read_text("ascii"))[1]) == states


def test_existing_file_needs_overwrite(tmp_path):
    model, source = get_model("context"), tmp_path / "plant.c"
    source.write_text("original")
    with pytest.raises(FileExistsError, match=r"plant\.c exists"):
        export_c(model, tmp_path)
    assert list(tmp_path.iterdir()) == [source] and source.read_text() == "original"
    paths = export_c(model, tmp_path, overwrite=True)
    assert "plant_step" in source.read_text()
    assert export_c(model, tmp_path) == paths  # the content is unchanged
    assert set(tmp_path.iterdir()) == set(paths)


def test_symlink_is_replaced_and_not_followed(tmp_path):
    directory, target = tmp_path / "output", tmp_path / "target"
    directory.mkdir()
    (directory / "plant.h").symlink_to(target)
    with pytest.raises(FileExistsError):
        export_c(get_model("context"), directory)
    header, _ = export_c(get_model("context"), directory, overwrite=True)
    assert not target.exists() and not header.is_symlink()


def test_invalid_model_is_rejected(tmp_path):
    model = fe_fast.NeuralODE([2, 2])
    with pytest.raises(TypeError, match="got a GroupedMLP"):
        export_c(model.net, tmp_path)
    model.net.weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match=r"net\.weight holds NaN"):
        export_c(model, tmp_path)


def test_fast_math_is_a_compile_error(tmp_path):
    _, source = export_c(get_model("context"), tmp_path)
    result = subprocess.run(["cc", "-ffast-math", "-fsyntax-only", source], capture_output=True, text=True)
    assert result.returncode != 0 and "-fno-finite-math-only" in result.stderr


@pytest.mark.parametrize("kind", ["physics_history", "context", "ode_input_map"])
def test_command_writes_same_source_as_function(kind, tmp_path, capsys):
    get_model(kind).save(tmp_path / "model.safetensors")
    run_export(tmp_path / "model.safetensors", "--out", tmp_path / "actual", "--name", "robot")
    output = capsys.readouterr().out
    for expected in export_c(get_model(kind), tmp_path / "expected", "robot"):
        actual = tmp_path / "actual" / expected.name
        assert actual.read_text() == expected.read_text() and str(actual) in output


def test_command_reports_errors(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    get_model("context").save("model")
    Path("plant.h").write_text("original")
    cases = {
        ("model",): "--overwrite",
        ("missing",): "No such file",
        ("plant.h",): "not a model",
        ("model", "--name", "a-b"): "'a-b'",
        ("model", "--out", "plant.h"): "plant.h",
    }
    for arguments, message in cases.items():
        with pytest.raises((OSError, ValueError), match=message):
            run_export(*arguments)
    assert Path("plant.h").read_text() == "original"
    run_export("model", "--overwrite")
    assert "plant_step" in Path("plant.h").read_text()
