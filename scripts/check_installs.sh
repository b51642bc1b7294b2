#!/usr/bin/env bash
# Installs HEAD outside the checkout from a wheel, an sdist and Git, and without a compiler. Runs two demos on each.
# Usage: scripts/check_installs.sh PYTHON, whose environment already has the dependencies.
set -euo pipefail

get_site_packages() {
  "$1" -c "import site; print(site.getsitepackages()[0])"
}

python=$("$1" -c "import sys; print(sys.executable)")
checkout=$PWD
dependency_directory=$(get_site_packages "$python")
temp_directory=$(mktemp -d)
trap 'rm -rf "$temp_directory"' EXIT
cd "$temp_directory"
git clone --quiet "$checkout" source
"$python" -m pip install --quiet build pandas
"$python" -m build --outdir dist source >/dev/null

check_install() {
  local venv=$1 package=$2 expected_cpp_status=$3
  "$python" -m venv "$venv"
  "$venv/bin/pip" install --quiet --no-deps --no-cache-dir "$package"
  echo "$dependency_directory" >"$(get_site_packages "$venv/bin/python")/dependencies.pth"
  "$venv/bin/fe-fast" info | grep "cpp .*$expected_cpp_status"
  "$venv/bin/fe-fast" demo van-der-pol --steps 20 --out "$venv/figures" >/dev/null
  local figure_count
  figure_count=$(ls "$venv/figures" | wc -l)
  test "$figure_count" = 5
  "$venv/bin/fe-fast" demo ground-robot --steps 20 --duration 45 --out "$venv/robot" >/dev/null
  test -s "$venv/robot/evaluation.png"
  test -s "$venv/robot/prediction.csv"
  echo "$venv: installed, and the demos run"
}

check_install wheel dist/*.whl available
check_install sdist dist/*.tar.gz available
check_install git "git+file://$temp_directory/source" available
CMAKE_ARGS=-DCMAKE_CXX_COMPILER=NOTFOUND check_install no-compiler dist/*.tar.gz "without its C++ kernels"
