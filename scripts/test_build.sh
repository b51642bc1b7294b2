#!/usr/bin/env bash
# Builds the package in a special way, into build/KIND, and tests that build.
# Usage: scripts/test_build.sh PYTHON sanitized|clang|gpu
set -euo pipefail
python=$1 kind=$2 target=$PWD/build/$2
kernel_tests=(tests/test_{conformance,estimation,least_squares,adaptive,rollout_behaviour,shooting,robustness}.py
  tests/test_{sensitivities,physics_ops,adaptive_derivatives}.py
  tests/test_{fused_calls,online_kernel}.py)

build() {
  rm -rf "$target"
  "$python" -m pip install --quiet --no-deps --target "$target" "$@" .
  # The install succeeds without a compiler, and would leave no kernels to test.
  compgen -G "$target/fe_fast/backends/_cpu_*" >/dev/null || { echo "${CXX:-c++} built no C++ kernels" >&2; exit 1; }
}

# With -S no .pth file is read, and so an editable install cannot take this build's place.
run() {
  local packages
  packages=$("$python" -c "import site; print(':'.join(site.getsitepackages() + [site.getusersitepackages()]))")
  mkdir -p "$target/checkout"
  ln -sf "$PWD"/{tests,benchmarks,docs,examples,README.md,CONTRIBUTING.md,CHANGELOG.md,pyproject.toml} "$target/checkout"
  (cd "$target/checkout" && PYTHONPATH=$target:${PYTHONPATH:-}:$packages ${launcher:-} "$interpreter" -S "$@")
}
interpreter=$("$python" -c "import sys, os; print(os.path.realpath(sys.executable))")

case $kind in
  sanitized)
    CXX=g++ build --config-settings cmake.define.FE_FAST_SANITIZE=ON --config-settings install.strip=false
    LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)" ASAN_OPTIONS=detect_leaks=0 \
      run -m pytest -q -s "${kernel_tests[@]}" -k "cpp or robustness or fused_calls or online_kernel"
    ;;
  clang)
    CXX=clang++ build
    run -m pytest -q "${kernel_tests[@]}" -k "cpp or robustness or fused_calls or online_kernel"
    ;;
  gpu)
    "$python" -c "import torch; assert torch.cuda.is_available(), 'torch sees no CUDA device'"
    command -v compute-sanitizer >/dev/null || { echo "compute-sanitizer, of the CUDA toolkit, is not on PATH" >&2; exit 1; }
    build --no-build-isolation --no-index
    run -m pytest -q -n "$(nproc)" -k "cuda or gpu"
    run -m tests.shape_sweep
    # One shape for each kernel. Without torch's cache, each tensor is an allocation that memcheck can bound.
    for tool in memcheck racecheck; do
      PYTORCH_NO_CUDA_MEMORY_CACHING=1 launcher="compute-sanitizer --tool $tool --error-exitcode 1" \
        run -m pytest -q tests/test_gpu_{kernels,physics}.py -m sanitized
    done
    run -c "from fe_fast.cli import main; main()" demo van-der-pol --device cuda
    run -m benchmarks workloads --device cuda --out "$PWD/benchmarks/results"
    ;;
  *) echo "unknown kind of build: $kind" >&2; exit 2 ;;
esac
