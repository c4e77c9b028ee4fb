"""The tensor's attributes and protocols, and how Python data becomes one."""

import copy
import operator
import pickle

import numpy as np
import pytest

import ranvier as rv
from ranvier.core import dtypes

MATRIX = np.arange(6.0).reshape(2, 3)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (True, rv.bool), (1, rv.int64), (1.0, rv.float32), (1j, rv.complex64), ([], rv.float32),
        ([1, 2.5], rv.float32), (range(3), rv.int64), (np.float64(1), rv.float64),
        ([np.ones(2), np.ones(2)], rv.float64), (np.ones(2, ">i2"), rv.int16),
        pytest.param(memoryview(b"ab"), rv.uint8, id="memoryview"),
    ],
    ids=str,
)  # fmt: skip
def test_asarray(value, dtype):
    tensor = rv.asarray(value)
    assert tensor.dtype == dtype
    assert tensor.tolist() == np.asarray(value).tolist()


def test_lists_of_tensors_promote_as_arithmetic_does():
    half = rv.asarray(1.5, rv.bfloat16)
    assert rv.asarray([2.0, half]).dtype == rv.bfloat16
    assert rv.asarray([[2.0], [half]], rv.int8).tolist() == [[2], [1]]


def test_python_floats_keep_their_digits_beside_tensors():
    assert rv.asarray([[0.1], [rv.ones((), rv.float64)]]).tolist() == [[0.1], [1.0]]


def test_python_integers_never_wrap(backend):
    def compare(x, n):
        return x == n, x < n, n <= x

    for dtype, inside, outside in ((np.uint8, 200, -56), (np.int8, -56, 200)):
        x = np.array([inside, 0], dtype)
        for run in (lambda f: f, rv.jit):
            found = run(compare)(rv.asarray(x), outside)
            assert [t.tolist() for t in found] == [a.tolist() for a in compare(x, outside)]
            assert run(rv.subtract)(x, inside).tolist() == (x - inside).tolist()
            with pytest.raises(rv.Error, match=str(outside)):
                run(rv.subtract)(x, outside).tolist()


def test_only_copy_false_shares_memory():
    for make in (rv.asarray, rv.from_dlpack):
        array = np.zeros(3)
        copied, lent = make(array), make(array, copy=False)
        array[0] = 1
        assert (copied[0].item(), lent[0].item()) == (0, 1)


def test_nothing_handed_out_can_change_a_tensor(backend):
    import torch

    tensor = rv.asarray(MATRIX) + 0
    torch.from_dlpack(tensor)[0] = -1
    if (imported := np.from_dlpack(tensor)).flags.writeable:  # NumPy 2.1 never lets it be.
        imported[0] = -1
    np.array(tensor)[0] = -1
    with pytest.raises(ValueError, match="read-only"):
        np.asarray(tensor)[0] = -1
    alias = tensor
    alias += 1
    assert tensor.tolist() == MATRIX.tolist()
    assert rv.from_dlpack(torch.from_dlpack(tensor.T)).tolist() == MATRIX.T.tolist()


@pytest.mark.parametrize("dtype", dtypes.ALL, ids=str)
def test_pickle_and_copy(dtype, backend):
    tensor = rv.asarray(MATRIX.astype(dtype))
    for clone in (pickle.loads(pickle.dumps(tensor)), copy.copy(tensor), copy.deepcopy(tensor)):
        assert (clone.spec, clone.tolist()) == (tensor.spec, tensor.tolist())


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (1.5, "Tensor(1.5, dtype=float32"),
        ([[1, 2], [30, 4]], "Tensor([[ 1,  2],\n        [30,  4]], dtype=int64"),
        (np.zeros((0, 2)), "Tensor([], shape=(0, 2), dtype=float64"),
        (
            np.arange(2000),
            "Tensor([   0,    1,    2, ..., 1997, 1998, 1999], shape=(2000,), dtype=int64",
        ),
        (np.array([0.5, 2], rv.bfloat16), "Tensor([0.5, 2. ], dtype=bfloat16"),
    ],
)
def test_printing(value, text):
    tensor = rv.asarray(value, device="numpy")
    assert repr(tensor) == str(tensor) == f"{text}, device='numpy')"


def test_python_protocols():
    tensor = rv.asarray(MATRIX)
    assert len(tensor) == 2
    assert [row.tolist() for row in tensor] == MATRIX.tolist()
    assert [row.tolist() for row in reversed(tensor)] == MATRIX[::-1].tolist()
    assert list(tensor[:0]) == []
    assert 4 in tensor and 9 not in tensor
    assert f"{tensor[1, 1]:.2f}" == "4.00"
    assert (round(tensor[0, 1] / 3, 2), round(tensor[0, 2] / 3)) == (0.33, 1)
    assert "abc"[rv.asarray(1)] == "b"
    assert complex(tensor[0, 1]) == 1
    assert [part.item() for part in divmod(rv.asarray(-7), 2)] == [-4, 1]
    assert tensor.block_until_ready() is tensor
    assert tensor.__array_namespace__(api_version="2024.12") is rv


@pytest.mark.parametrize("name", ["sum", "mean", "min", "max", "argmin", "argmax", "all", "any"])
def test_reduction_methods_leave_numpy_functions_to_numpy(name):
    tensor, wanted = rv.asarray(MATRIX), getattr(MATRIX, name)(1, keepdims=True)
    ours, numpys = (
        getattr(tensor, name)(1, keepdims=True),
        getattr(np, name)(tensor, 1, keepdims=True),
    )
    assert (type(ours), type(numpys)) == (rv.Tensor, np.ndarray)
    assert ours.tolist() == numpys.tolist() == wanted.tolist()


def test_shape_methods():
    tensor = rv.asarray(MATRIX)
    assert tensor.reshape(3, 2).shape == tensor.reshape((3, -1)).shape == tensor.T.shape == (3, 2)
    assert tensor.reshape(-1).astype(rv.int8).spec is rv.Spec((6,), rv.int8)
    assert np.reshape(tensor, (3, 2)).tolist() == MATRIX.reshape(3, 2).tolist()


@pytest.mark.parametrize("left", [MATRIX, np.float64(2), [1.0, 2.0, 3.0], 2], ids=type)
def test_the_tensor_may_be_on_the_right(left):
    for operation in (operator.sub, operator.pow, operator.lt, operator.mod):
        result = operation(left, rv.asarray(MATRIX + 1))
        assert isinstance(result, rv.Tensor)
        np.testing.assert_allclose(result, operation(left, MATRIX + 1))


@pytest.mark.parametrize(
    "formula",
    [
        lambda a, n, flag: a * 3 + n / 7,
        lambda a, n, flag: abs(-a) ** 2 % 0.003 + n // 2 + n % -3,
        lambda a, n, flag: n**-1 + 2**n + (n << 1) + ~n + (+a),
        lambda a, n, flag: (flag + flag) * a - (flag & (n > 3)),
    ],
)
def test_traced_python_scalars_behave_as_python_scalars(formula):
    for dtype in (rv.float16, rv.float64):
        ones = rv.ones(2, dtype)
        result = rv.jit(lambda x, *scalars: x * formula(*scalars))(ones, 0.1, 5, True)
        assert result.dtype == dtype
        assert result.tolist() == (ones * formula(0.1, 5, True)).tolist()


def test_small_powers_are_multiplications():
    graph = rv.make_graph(lambda x: x**5)(rv.Spec((3,), rv.float32))
    assert [equation.primitive.name for equation in graph.equations] == ["mul"] * 3


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda: rv.asarray([[1, 2], [3]]), ValueError, "ragged"),
        (lambda: rv.asarray([rv.ones(2), rv.ones(3)]), ValueError, "ragged"),
        (lambda: rv.asarray(np.array([1, None])), TypeError, "object"),
        (lambda: rv.asarray(["a"]), TypeError, "text"),
        (lambda: rv.asarray([300], rv.uint8), ValueError, "300"),
        (lambda: rv.grad(np.sum)(rv.ones(2)), TypeError, "lose its derivative"),
        (lambda: rv.grad(np.exp)(1.0), TypeError, "lose its derivative"),
        (lambda: rv.asarray([1j], rv.float32), TypeError, "complex"),
        (lambda: rv.ones(2) * 10**400, ValueError, "1329 bits"),
        (lambda: rv.asarray([1, 2**63]), ValueError, "uint64"),
        (lambda: rv.asarray(np.array([1j]), rv.float32), TypeError, "rv.real"),
        (lambda: rv.asarray([1.0], copy=False), ValueError, "needs a copy"),
        (lambda: rv.ones(2, rv.uint8) + 300, ValueError, "does not fit uint8"),
        (lambda: rv.ones(2) + rv.ones(3), ValueError, r"\(2,\) and \(3,\)"),
        (lambda: bool(rv.ones(2)), ValueError, "rv.any"),
        (lambda: len(rv.ones(())), TypeError, "no length"),
        (lambda: iter(rv.ones(())), TypeError, "no length"),
        (lambda: operator.index(rv.ones(())), TypeError, "integer tensor"),
        (lambda: float(rv.asarray(1j)), TypeError, "complex64"),
        (lambda: rv.ones((2, 2, 2)).T, ValueError, "mT"),
        (lambda: rv.ones(2).mT, ValueError, "two axes"),
        (lambda: rv.ones(2).__dlpack__(copy=False), BufferError, "immutable"),
        (lambda: rv.ones(2, rv.bfloat16).__dlpack__(), BufferError, "bfloat16"),
        (lambda: rv.ones(2).__array_namespace__(api_version="1999.12"), ValueError, "2024.12"),
        (lambda: rv.jit(lambda n: 2**n)(-1), ValueError, "power -1. Write the base as a float"),
    ],
)
def test_bad_input(use, error, message):
    with pytest.raises(error, match=message) as caught:
        use()
    assert isinstance(caught.value, rv.Error)


def test_a_scalar_formats_as_its_value():
    assert f"{rv.asarray(0.1)} {rv.asarray(True)}" == f"{np.float32(0.1)!s} True"
    assert f"{rv.ones(1)}" == repr(rv.ones(1))
    seen = []
    rv.jit(lambda x: seen.append(f"{x}"))(rv.ones(()))
    assert seen == ["Traced(float32[])"]


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([1.0, np.float64(2)], rv.float64),
        ([np.float32(1), 2.0], rv.float32),
        ([np.float16(1), 2], rv.float16),
        ([np.int8(1), 2.5], rv.float32),
        ([np.float32(1), 2j], rv.complex64),
        ([np.uint64(2**63), 1], rv.uint64),
        ([np.ones(2, np.float32), [1.0, 2.0]], rv.float32),
    ],
)
def test_a_list_that_mixes_numpy_and_python_numbers_promotes_in_any_order(values, dtype):
    for ordered in (values, values[::-1]):
        found = rv.asarray(ordered)
        assert (found.dtype, found.tolist()) == (dtype, np.array(ordered, dtype).tolist())


@pytest.mark.parametrize("dtype", [None, rv.float32, rv.bool])
@pytest.mark.parametrize("values", [[None, 1], ["1", "2"], np.ma.masked_array([1, 2], [0, 1])])
def test_a_dtype_does_not_make_numbers_of_text_or_of_gaps(values, dtype):
    with pytest.raises(rv.Error, match=r"drop text, None|\.filled"):
        rv.asarray(values, dtype)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int64, np.uint64])
def test_any_python_integer_compares_with_any_integer_tensor(backend, dtype):
    def compare(x, n):
        return [x < n, n < x, x <= n, x == n, x != n]

    x, compiled = np.array([np.iinfo(dtype).min, 1, np.iinfo(dtype).max], dtype), rv.jit(compare)
    for n in (-(2**70), -300, -1, 1, 300, 2**63 - 1, 2**63, 2**70):
        expected = [row.tolist() for row in compare(x.astype(object), n)]
        for function in (compare, compiled) if abs(n) < 2**63 else (compare,):
            assert [row.tolist() for row in function(rv.asarray(x), n)] == expected


def test_a_traced_integer_that_does_not_fit_raises_as_a_plain_one_does(backend):
    for add in (operator.add, rv.jit(operator.add)):
        with pytest.raises(ValueError, match=r"^The number -129 does not fit int8, which holds"):
            add(rv.ones(2, rv.int8), -129)


@pytest.mark.parametrize("name", ["prod", "std", "var", "flatten", "squeeze"])
def test_methods_agree_with_numpys(name):
    array = MATRIX[:, None] + 1
    method = operator.methodcaller(name)
    for found in (method(rv.asarray(array)), rv.jit(method)(array)):
        np.testing.assert_allclose(found, method(array))


def test_divmod_takes_a_tensor_on_either_side():
    assert [part.item() for part in divmod(-7, rv.asarray(2))] == [-4, 1]


@pytest.mark.parametrize(
    "lists", [[0.1], [[0.1, 2], [3.5, True]], [[[1e39], [-0.0]], [[np.nan], [1e-50]]], [[], []]]
)
@pytest.mark.parametrize("dtype", [None, rv.float64, rv.bfloat16])
def test_lists_of_floats_read_as_in_numpy(lists, dtype):
    with np.errstate(over="ignore"):
        expected = np.array(lists, np.float32 if dtype is None else dtype)
    found = np.asarray(rv.asarray(lists, dtype=dtype))
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert found.tobytes() == expected.tobytes()


@pytest.mark.parametrize("lists", [[1.0, None], [1.0, "2"], [[1.0], [2.0, 3.0]], [1.0, [2.0]]])
def test_lists_that_only_start_with_floats_are_refused(lists):
    with pytest.raises(rv.Error):
        rv.asarray(lists, dtype=rv.float32)
