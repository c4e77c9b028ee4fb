"""Compares a model's values and gradients with those of an oracle."""

import numpy as np
import torch

import ranvier as rv
from ranvier.nn.paths import by_path, nest


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def random_weights(model, inputs):
    """Weights with no zeros or ones, which would hide a wrong formula."""
    weights = model.init(inputs)
    params, buffers = (
        {
            path: normal(*value.shape, seed=index + 1) * 0.4
            for index, (path, value) in enumerate(by_path(group).items())
        }
        for group in (weights.params, weights.buffers)
    )
    return weights.merge(params=params, buffers={p: abs(v) + 0.5 for p, v in buffers.items()})


def run(model, weights, inputs, mode="inference"):
    """The outputs, signed random cotangents, and the gradients of parameters and float inputs."""
    _, apply = model.build(mode)
    floats = {name: x for name, x in inputs.items() if x.dtype.kind == "f"}

    def outputs(params, floats):
        arguments = weights.merge(params=params), inputs | floats
        output = apply(*arguments, rv.random.key(0))[0] if mode == "train" else apply(*arguments)
        return rv.tree.leaves(output)

    specs = rv.eval_shape(outputs, weights.params, floats)
    cotangents = [normal(*spec.shape, seed=90 + index) for index, spec in enumerate(specs)]

    @rv.jit
    def both(params, floats, cotangents):
        values, pull = rv.vjp(outputs, params, floats)
        return values, pull(cotangents)

    values, (of_params, of_inputs) = both(weights.params, floats, cotangents)
    return values, cotangents, by_path(of_params) | of_inputs


def assert_close(actual, expected, name=""):
    expected = np.asarray(expected)
    assert np.shape(actual) == expected.shape, name
    scale = max(np.abs(expected).max(initial=0), 1)
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5 * scale, err_msg=name)


def assert_matches_torch(model, inputs, reference, mode="inference"):
    """`reference(w, **inputs)` gets the weights of the model's one layer, in float64."""
    weights = random_weights(model, inputs)
    values, cotangents, gradients = run(model, weights, inputs, mode)
    named = by_path(weights.params) | by_path(weights.buffers) | inputs
    leaves = {path: torch.tensor(np.array(value)) for path, value in named.items()}
    leaves |= {p: x.double().requires_grad_() for p, x in leaves.items() if x.is_floating_point()}
    own = nest({p.partition("/")[2]: x for p, x in leaves.items() if p not in inputs})
    expected = rv.tree.leaves(reference(own, **{name: leaves[name] for name in inputs}))
    for value, wanted in zip(values, expected, strict=True):
        assert value.dtype == rv.float32
        assert_close(value, wanted.detach())
    torch.autograd.backward(expected, [torch.tensor(c).double() for c in cotangents])
    assert gradients
    for path, gradient in gradients.items():
        wanted = leaves[path].grad
        assert_close(gradient, torch.zeros(gradient.shape) if wanted is None else wanted, path)
