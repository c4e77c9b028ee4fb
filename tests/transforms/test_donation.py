"""`jit(donate=)`: results take over memory that nobody else can see, and no other."""

import copy
import pickle

import numpy as np
import pytest

import ranvier as rv

SHAPE = (4, 64, 64)  # Past the size below which state is simply copied.


def write(cache, position, value):
    return cache.at[:, position].set(value)


def address(tensor):
    return np.asarray(tensor).ctypes.data


def written(*positions):
    expected = np.zeros(SHAPE, np.float32)
    expected[:, list(positions)] = 1
    return expected


@pytest.mark.parametrize("name", ["native", "xla"])
def test_an_update_stays_in_the_donated_memory(name):
    with rv.use_backend(name):
        update = rv.jit(write, donate="cache")
        cache = update(rv.zeros(SHAPE), 0, 1.0)
        first = address(cache)
        for position in (3, 5):
            cache = update(cache, position, 1.0)
            assert address(cache) == first
    np.testing.assert_array_equal(cache, written(0, 3, 5))


USES = {
    "arithmetic": lambda x: x + 1,
    "numpy": np.asarray,
    "jit": rv.jit(lambda x: x * 2),
    "closure": lambda x: rv.jit(lambda y: x * y)(1.0),
    "donate": rv.jit(lambda x: x * 2, donate=0),
    "grad": rv.grad(rv.sum),
    "pickle": pickle.dumps,
    "index": lambda x: x[0, 0, 0].item(),
    "move": lambda x: x.to_device("numpy"),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_later_use_is_an_error_that_says_why(backend, use):
    cache = rv.zeros(SHAPE)
    rv.jit(write, donate=0)(cache, 0, 1.0)
    assert (cache.shape, repr(cache)) == (SHAPE, "Donated(float32[4,64,64])")
    with pytest.raises(rv.Error, match="donated to a jitted function"):
        use(cache)


WITNESSES = {
    "array": np.asarray,
    "part of the array": lambda x: np.asarray(x)[1:].T,
    "memoryview": lambda x: memoryview(np.asarray(x)),
    "reshape": lambda x: x.reshape(-1),
    "slice": lambda x: x[1],
    "copy": copy.copy,
    "deep copy": lambda x: copy.deepcopy({"x": x})["x"],
    "asarray": lambda x: rv.asarray(x, copy=True),
    "astype": lambda x: rv.astype(x, rv.float32),
    "result": rv.jit(lambda x: x),
    "moved": lambda x: x.to_device("numpy"),
}


@pytest.mark.parametrize("look", WITNESSES.values(), ids=WITNESSES)
def test_memory_that_something_else_can_see_is_not_written(backend, look):
    cache = rv.jit(lambda x: x - 1)(rv.ones(SHAPE))
    witness = look(cache)
    np.testing.assert_array_equal(rv.jit(write, donate=0)(cache, 2, 1.0), written(2))
    assert not np.any(np.asarray(witness))


def test_a_numpy_array_is_never_written(backend, tmp_path):
    array = np.zeros(SHAPE, np.float32)
    np.save(tmp_path / "zeros.npy", array)
    update = rv.jit(write, donate=0)
    mapped = rv.asarray(np.load(tmp_path / "zeros.npy", mmap_mode="r+"), device="numpy", copy=False)
    for given in (array, rv.asarray(array, device="numpy", copy=False), mapped):
        np.testing.assert_array_equal(update(given, 1, 1.0), written(1))
    assert not array.any() and not np.load(tmp_path / "zeros.npy").any()


@pytest.mark.parametrize("donate", [0, (0, 1)])
def test_one_tensor_may_be_two_arguments(backend, donate):
    x = rv.zeros(SHAPE)
    both = rv.jit(lambda a, b: (write(a, 1, 1.0), rv.flip(b, axis=1) + 0), donate=donate)
    first, second = both(x, x)
    np.testing.assert_array_equal(first, written(1))
    np.testing.assert_array_equal(second, written())


def test_each_update_goes_to_its_own_input_whatever_the_order():
    def step(token, cache):
        keys, values = write(cache["keys"], 1, token), write(cache["values"], 2, token)
        return keys + values, (values, keys), token

    cache = {name: rv.jit(rv.zeros_like)(rv.ones(SHAPE)) for name in ("keys", "values")}
    places = {name: address(x) for name, x in cache.items()}
    total, (values, keys), token = rv.jit(step, donate=1)(1.0, cache=cache)
    assert (address(keys), address(values), token.item()) == (places["keys"], places["values"], 1)
    np.testing.assert_array_equal(total, written(1, 2))


@pytest.mark.parametrize("op", ["set", "add"])
@pytest.mark.parametrize(
    "index", [np.s_[:, 5], np.s_[1, -3:], np.s_[..., None, 9:2:-3], np.s_[::-1, 0, :]], ids=str
)
def test_a_thin_slice_is_written_where_it_lies(op, index):
    random = np.random.default_rng(0)
    x = random.normal(size=SHAPE).astype(np.float32)
    values = random.normal(size=x[index].shape).astype(np.float32)
    update = rv.jit(lambda x, values: getattr(x.at[index], op)(values), donate=0)
    assert str(x.size) not in update.explain(x, values).partition("\n")[2]
    found = update(rv.asarray(x), values)
    x[index] = values if op == "set" else x[index] + values
    np.testing.assert_array_equal(found, x)


def test_results_equal_those_without_donation(backend):
    def step(a, b, small):
        return b, a.mT @ a, small + rv.sum(b), rv.astype(a, rv.int32)

    values = np.random.default_rng(0).integers(-3, 3, (2, *SHAPE)).astype(np.float32)
    expected = rv.jit(step)(*values, 1.0)
    found = rv.jit(step, donate=(0, 1, 2))(*map(rv.asarray, values), rv.asarray(1.0))
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_array_equal(one, other)


@pytest.mark.parametrize("name", ["numpy", "native"])
def test_a_call_that_fails_gives_the_tensor_back(name):
    cache = rv.zeros(SHAPE)
    with pytest.raises(IndexError):
        rv.jit(write, backend=name, donate=0)(cache, 64, 1.0)
    np.testing.assert_array_equal(cache, written())


def test_nothing_is_donated_inside_a_trace_or_to_explain_and_profile():
    update, cache = rv.jit(write, donate=0), rv.zeros(SHAPE)
    rv.jit(lambda cache: update(cache, 1, 1.0) + cache)(cache)
    assert "copy" not in update.explain(cache, 1, 1.0)
    update.profile(cache, 1, 1.0)
    np.testing.assert_array_equal(cache, written())


def test_it_pickles_with_its_choice():
    cache = rv.zeros(SHAPE)
    pickle.loads(pickle.dumps(rv.jit(rv.negative, donate=0)))(cache)
    assert repr(cache).startswith("Donated")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"donate": "cash"}, "Did you mean 'cache'"),
        ({"donate": 3}, "donate=3 must count from 0"),
        ({"donate": True}, "donate takes positions and names"),
        ({"donate": 0, "static": "cache"}, "'cache' is in both"),
    ],
)
def test_a_bad_choice_is_an_error(options, message):
    with pytest.raises(rv.Error, match=message):
        rv.jit(write, **options)


@pytest.mark.parametrize("rows", [2, 4, 9])
def test_donating_a_slice_leaves_its_tensor_whole(rows):
    whole = rv.zeros(SHAPE)
    rv.jit(write, donate="cache", backend="numpy")(whole[:rows], 0, 1.0)
    np.testing.assert_array_equal(whole, written())
