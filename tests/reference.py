"""Reference implementation: float64 loops over nets, samples and steps. It shares no code with fe_fast."""

import math

import torch

ACTIVATIONS = {
    "tanh": torch.tanh,
    "relu": torch.relu,
    "sigmoid": lambda x: 1 / (1 + torch.exp(-x)),
    "silu": lambda x: x / (1 + torch.exp(-x)),
    "gelu": lambda x: x * torch.erfc(-x / math.sqrt(2)) / 2,
    "softplus": lambda x: torch.where(x > 20, x, torch.log1p(torch.exp(x.clamp(max=21)))),
}
INPUT_FUNCTIONS = {"sin": [torch.sin], "cos": [torch.cos], "sincos": [torch.sin, torch.cos]}


def mlp(parameters, sizes, activation="tanh", bias=True, input_map=None):
    """Returns the forward function of one net, given its flat `parameters`."""

    def net(x):
        if input_map is not None:
            columns = []
            for index, entry in enumerate(input_map):
                if entry in INPUT_FUNCTIONS:
                    columns += [function(x[..., index]) for function in INPUT_FUNCTIONS[entry]]
                elif entry != "ignore":
                    columns.append(x[..., index] ** entry)
            x = torch.stack(columns, -1)
        offset = 0
        for layer in range(len(sizes) - 1):
            fan_in, fan_out = sizes[layer], sizes[layer + 1]
            weight = parameters[offset : offset + fan_in * fan_out].reshape(fan_out, fan_in)
            x = x @ weight.T
            offset += fan_in * fan_out
            if bias:
                x = x + parameters[offset : offset + fan_out]
                offset += fan_out
            if layer < len(sizes) - 2:
                x = ACTIVATIONS[activation](x)
        return x

    return net


def step(f, t, x, h, method):
    """The increment of dx/dt = f(t, x). `t` and `h` are `[..., 1]`."""
    k1 = f(t, x)
    if method == "euler":
        return h * k1
    k2 = f(t + h / 2, x + h / 2 * k1)
    if method == "midpoint":
        return h * k2
    k3 = f(t + h / 2, x + h / 2 * k2)
    k4 = f(t + h, x + h * k3)
    return h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)


def as_field(net, control, has_time_input):
    def field(t, x):
        inputs = [t.expand(*x.shape[:-1], 1)] if has_time_input else []
        inputs.append(x)
        if control is not None:
            inputs.append(control.expand(*x.shape[:-1], -1))
        return net(torch.cat(inputs, -1))

    return field


def increments(nets, x, dt, controls=None, method="rk4", time_input=None, t=None):
    h = dt[..., None]
    start_time = t[..., None] if time_input == "absolute" else torch.zeros_like(h)
    return torch.stack([step(as_field(net, controls, time_input), start_time, x, h, method) for net in nets], -1)


def rollout(
    nets,
    x0,
    times,
    coefficients=None,
    controls=None,
    method="rk4",
    mix="field",
    substeps=1,
    time_input=None,
    physics=None,
):
    """`physics` is a function of [time, state, control], like a net."""
    if coefficients is None:
        coefficients = torch.ones(1, 1, dtype=x0.dtype)
    states = [x0]
    for interval in range(times.shape[-1] - 1):
        h = ((times[..., interval + 1] - times[..., interval]) / substeps)[..., None]
        control = None if controls is None else controls[..., interval, :]
        start_time = times[..., interval, None] if time_input == "absolute" else 0
        fields = [as_field(net, control, time_input) for net in nets]

        def mixed_field(t, x, fields=fields, control=control):
            known = 0 if physics is None else as_field(physics, control, time_input)(t, x)
            return known + sum(coefficients[..., j] * field(t, x) for j, field in enumerate(fields))

        x = states[-1]
        for substep in range(substeps):
            t = substep * h + start_time
            if mix == "field":
                x = x + step(mixed_field, t, x, h, method)
            else:
                x = x + sum(coefficients[..., j] * step(field, t, x, h, method) for j, field in enumerate(fields))
        states.append(x)
    return torch.stack(states, -2)


def rollout_with_max_step(nets, x0, times, coefficients, controls, max_step, substeps=1, **options):
    """Solves each sample and interval on its own. Every tensor has one leading axis of samples."""
    samples = []
    for sample in range(len(x0)):
        states = [x0[sample]]
        for interval in range(times.shape[-1] - 1):
            span = times[sample, interval : interval + 2]
            count = max(math.ceil(abs((span[1] - span[0]).item()) / max_step - 1e-3), 1) * substeps
            control = None if controls is None else controls[sample, interval : interval + 1]
            states.append(rollout(nets, states[-1], span, coefficients[sample], control, substeps=count, **options)[-1])
        samples.append(torch.stack(states))
    return torch.stack(samples)


def differentiate(function, inputs, seeds):
    """The value of `function(**inputs)`, and its derivative along each column of the `seeds`, from reverse mode."""
    names = [name for name, seed in seeds.items() if seed is not None]
    sources = [inputs[name].detach().requires_grad_() for name in names]
    value = function(**inputs | dict(zip(names, sources, strict=True)))
    # The gradients are linear in grad_output, so differentiating them with respect to it gives Jacobian products.
    grad_output = torch.zeros_like(value, requires_grad=True)
    gradients = torch.autograd.grad(value, sources, grad_output, create_graph=True)
    columns = []
    for column in range(seeds[names[0]].shape[-1]):
        pairs = zip(names, gradients, strict=True)
        product = sum((gradient * seeds[name][..., column]).sum() for name, gradient in pairs)
        columns += torch.autograd.grad(product, grad_output, retain_graph=True)
    return value.detach(), torch.stack(columns, -1)


def least_squares(features, targets, ridge, per_dim=False, weights=None):
    """Returns the coefficients and the Gram matrices."""
    if features.ndim > 3:
        results = []
        for index in range(len(features)):
            system_weights = None if weights is None else weights[index]
            results.append(least_squares(features[index], targets[index], ridge, per_dim, system_weights))
        solutions, grams = zip(*results, strict=True)
        return torch.stack(solutions), torch.stack(grams)
    point_count, dim_count, k = features.shape
    weights = torch.ones(point_count, dtype=features.dtype) if weights is None else weights
    solutions, grams = [], []
    dim_groups = [[dim] for dim in range(dim_count)] if per_dim else [range(dim_count)]
    for group in dim_groups:
        gram = sum(features[:, dim].T @ (weights[:, None] * features[:, dim]) for dim in group)
        right_hand_side = sum(features[:, dim].T @ (weights * targets[:, dim]) for dim in group)
        solutions.append(torch.linalg.solve(gram + ridge * torch.eye(k, dtype=gram.dtype), right_hand_side))
        grams.append(gram)
    return torch.stack(solutions), torch.stack(grams)
