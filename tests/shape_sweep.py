"""Random shapes on random GPU kernels against float64: `python -m tests.shape_sweep [--seed N] [--count N]`.

Each shape runs in a process of its own, since an illegal access ends the CUDA context. The check that guards `auto`
is bypassed, so that a faulty kernel shows. Under TRITON_INTERPRET=1 the sizes are small. Exits with 1 on a failure.
"""

import argparse
import os
import random
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

TIMEOUT = 600


def draw_physics(generator, shape):
    """An expression whose outputs are `gain * a * function(b)` of random inputs a and b, and the same in PyTorch."""
    import torch

    from fe_fast.core.expression_builder import ExpressionBuilder

    terms = [
        (
            generator.uniform(-1, 1),
            generator.choice(["sin", "cos", "tanh"]),
            *generator.choices(range(shape.n_inputs), k=2),
        )
        for _ in range(shape.d)
    ]
    builder = ExpressionBuilder(shape.n_inputs)
    inputs = builder.inputs

    def compute_physics(x):
        return torch.stack([gain * x[..., a] * getattr(torch, name)(x[..., b]) for gain, name, a, b in terms], -1)

    outputs = [gain * inputs[a] * builder.apply(name, inputs[b]) for gain, name, a, b in terms]
    return builder.build(outputs), compute_physics


def check_shape(seed):
    import torch
    from triton.runtime.errors import OutOfResources

    from fe_fast.core.operands import NeedsInputGrad
    from fe_fast.core.signatures import HasSeed, IntegrationSignature, get_bucket
    from fe_fast.kernels.candidates import list_candidates

    from .backends import TRITON, pin_candidate
    from .compare import Shape, check_increments, check_sensitivities, make_rollout_inputs
    from .test_gpu_physics import check_physics_rollout

    (backend,), generator = TRITON, random.Random(seed)
    choose = generator.choice
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    batch = choose([1, 67] if backend.is_interpreted else [1, 67, 700, 5000])
    # In a large batch, float32 flips the sign of some ReLU input, and with it that sample's gradient.
    activations = ["tanh", "sigmoid", "silu", "gelu", "softplus", *["relu"] * (3 if batch < 100 else 0)]
    shape = Shape(
        d=choose([1, 2, 2, 4, 6, 13, 29]),
        m=choose([0, 0, 1, 4]),
        hidden=tuple(choose([5, 16, 32, 33, 50, 64, 64, 77, 128, 256]) for _ in range(choose([1, 2, 2, 3]))),
        k=choose([1, 2, 3] if backend.is_interpreted else [1, 2, 8, 11, 40]),
        activation=choose(activations),
        bias=choose([True, True, False]),
        time_input=choose([None, "step", "absolute"]),
    )
    mix, method = choose(["none", "field", "step"]), choose(["euler", "midpoint", "rk4"])
    if generator.random() < 0.3:
        entries = [choose([1, 1, 2, "sincos", "ignore"]) for _ in range(shape.n_inputs - 1)]
        shape.input_map = (*entries, 1)
    tangent_count = choose([0, 0, 1, 8, 15]) if mix != "none" else 0
    physics, compute_physics = draw_physics(generator, shape) if mix == "field" and choose([0, 1]) else (None, None)
    batch = max(batch // max(tangent_count, 1), 1)
    needs, bucket = NeedsInputGrad(not tangent_count), get_bucket(batch * max(tangent_count, 1))
    signature = IntegrationSignature(
        shape.net().architecture.key, "", mix, shape.k, True, 0, 0, 0, needs, bucket, False, HasSeed(tangent_count > 0)
    )
    tiers = list_candidates(signature, multiprocessor_count=shape.k)
    candidate = choose(tiers[0] if generator.random() < 0.75 else [each for tier in tiers for each in tier])
    print(f"{candidate.name}, mix={mix}, {method}, batch={batch}, n={tangent_count}, {physics}, {shape}", flush=True)
    options, per_dim = {"mix": mix, "method": method}, seed % 2 == 0
    try:
        with backend.active(), pin_candidate(backend, candidate):
            if mix == "none":
                check_increments(shape, (batch,), backend, torch.float32, method)
            elif tangent_count:
                options |= {"physics": physics, "reference_options": options | {"physics": compute_physics}}
                check_sensitivities(shape, (batch,), backend, torch.float32, tangent_count, per_dim=per_dim, **options)
            else:
                inputs = make_rollout_inputs(shape, (batch,), 2, per_dim)
                check_physics_rollout(shape, inputs, backend, physics, compute_physics, **options)
        print("passed")
    except OutOfResources:
        print("too large for this card")


def run_in_process(seed):
    """The outcome, and a description of the shape and of any failure."""
    command = [sys.executable, *["-S"] * sys.flags.no_site, "-m", __spec__.name, "--single", "--seed", str(seed)]
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
    except subprocess.TimeoutExpired:
        return "failed", f"no result within {TIMEOUT} s"
    lines = result.stdout.splitlines()
    if result.returncode != 0:
        return "failed", f"{lines[:1]} exit code {result.returncode}: {result.stderr.strip()[-400:]}"
    return lines[-1], lines[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0, help="of the first shape")
    parser.add_argument("--count", type=int, default=64)
    parser.add_argument("--single", action="store_true", help="check one shape in this process")
    options = parser.parse_args()
    if options.single:
        return check_shape(options.seed)
    seeds, totals = range(options.seed, options.seed + options.count), Counter()
    with ThreadPoolExecutor(min(os.cpu_count(), 16)) as pool:
        for seed, (outcome, description) in zip(seeds, pool.map(run_in_process, seeds), strict=True):
            totals[outcome] += 1
            print(f"seed {seed} {outcome}: {description}", flush=True)
    print(dict(totals))
    sys.exit(totals["failed"] > 0)


if __name__ == "__main__":
    main()
