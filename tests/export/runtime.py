"""Exporting a model and comparing ONNX Runtime with Ranvier."""

import numpy as np
import onnx
import onnxruntime

import ranvier as rv
from ranvier import nn


def floats(*shape, dtype=np.float32):
    """A function from a batch size to random inputs."""
    return lambda batch: np.random.default_rng(batch).normal(size=(batch, *shape)).astype(dtype)


def ids(count, *shape):
    return lambda batch: np.random.default_rng(batch).integers(0, count, (batch, *shape))


def applying(fn):
    return nn.Input("x") >> nn.Lambda(fn)


def rows_of(values, dtype):
    return lambda batch: np.tile(np.array(values).astype(dtype), (batch, 1))


def open_session(path, threads=1):
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def trained(model, example, **options):
    """Weights in which no bias is zero and no scale is one."""
    rng = np.random.default_rng(0)
    return rv.tree.map(
        lambda w: rv.asarray((np.asarray(w) + rng.uniform(0, 0.02, w.shape)).astype(w.dtype)),
        model.init(example, **options),
    )


def check(path, model, make, *, batches=(1, 5), tolerance=1e-5, dtype=np.float32):
    """Export at a batch size of 2, and compare at others. Gives the ONNX model."""

    def inputs(batch):
        makers = make if isinstance(make, dict) else {"x": make}
        return {name: maker(batch) for name, maker in makers.items()}

    with rv.use_backend("numpy"):
        weights = trained(model, inputs(2), dtype=dtype)
        rv.export.to_onnx(path, model, weights, inputs(2))
        session = open_session(path)
        for batch in batches:
            expected = rv.tree.leaves(model.predict(weights, inputs(batch)))
            for got, wanted in zip(session.run(None, inputs(batch)), expected, strict=True):
                if wanted.dtype.kind == "f":
                    np.testing.assert_allclose(got, wanted, tolerance, tolerance, strict=True)
                else:
                    np.testing.assert_array_equal(got, wanted, strict=True)
    return onnx.load(path)
