import threading
import weakref

import numpy as np
import pytest

import ranvier as rv
from ranvier.core import tracing

SCALAR = rv.Spec((), rv.float32)


@pytest.mark.parametrize("use", [bool, float, int, np.asarray, rv.Tensor.item, rv.Tensor.tolist])
def test_a_traced_value_cannot_be_read(use):
    with pytest.raises(TypeError, match=r"rv\.cond.*static=") as caught:
        rv.jit(lambda x: use(x))(rv.ones(()))
    assert isinstance(caught.value, rv.Error)


@pytest.mark.parametrize(
    "use",
    [
        bool,
        np.asarray,
        rv.sin,
        lambda x: x + 1,
        rv.jit(rv.sin),
        rv.grad(rv.sin),
        lambda x: rv.jit(lambda: x)(),
        lambda x: rv.scan(lambda c, _: (c + x, None), 0.0, length=2),
    ],
)
@pytest.mark.parametrize("transform", [rv.make_graph, rv.grad])
def test_a_traced_value_cannot_outlive_its_trace(transform, use):
    kept = []
    transform(lambda x: kept.append(x) or x)(rv.ones(()))
    with pytest.raises(TypeError, match="outside the function that traced it"):
        use(kept[0])


def test_a_leaked_value_keeps_no_data_alive():
    kept, data = [], rv.ones(())
    rv.grad(lambda x: kept.append(x) or x)(data)
    reference = weakref.ref(data)
    del data
    assert reference() is None


def test_other_threads_are_not_traced():
    seen = []

    def fn(x):
        thread = threading.Thread(target=lambda: seen.append((rv.ones(()) + 1).item()))
        thread.start()
        thread.join()
        return x

    assert not rv.make_graph(fn)(SCALAR).equations
    assert seen == [2]


def test_unused_work_and_captures_are_dropped():
    used, unused = rv.ones(()), rv.zeros(())
    graph, captured = tracing.trace(lambda x: [(x * unused, x + used + used)[1]], [SCALAR])
    assert [step.primitive.name for step in graph.equations] == ["add", "add"]
    assert len(captured) == 1 and captured[0] is used


@pytest.mark.parametrize("transform", [rv.grad, rv.jit, lambda f: rv.vmap(f, None, axis_size=2)])
def test_transforms_keep_each_operations_label(transform):
    def fn(x):
        with tracing.named_scope("layer"):
            return rv.sin(x)

    (first, *_) = [
        step
        for step in rv.make_graph(transform(fn))(SCALAR).equations
        if step.primitive.name in ("sin", "cos")
    ]
    assert first.origin.scope == "layer"


def test_a_cached_trace_takes_each_callers_label():
    shared = rv.jit(rv.sin)

    def fn(x):
        for name in ("first", "second"):
            with tracing.named_scope(name):
                x = shared(x)
        return x

    assert [e.origin.scope for e in rv.make_graph(fn)(SCALAR).equations] == ["first", "second"]
