"""A decoder gives what `predict` gives on the whole sequence, or refuses the model."""

import numpy as np
import pytest

import ranvier as rv
from ranvier import nn
from tests.nn import causal_models
from tests.nn.causal_models import IDS, LAYERS, WIDTH, decoded, language_model
from tests.nn.layers.harness import assert_close, normal, random_weights

X = nn.Input("x")
TEXT = np.random.default_rng(0).integers(1, IDS, (3, 30))
LENGTHS = np.array([1, 7, 20])
PLACES = np.arange(3)[:, None], LENGTHS[:, None] + np.arange(-1, 3)


@pytest.fixture(autouse=True)
def _uncompiled():
    with rv.use_backend("numpy"):
        yield


def attending(**options):
    model = language_model([nn.MultiHeadAttention(2, causal=True), nn.PositionEmbedding(30)])
    weights = random_weights(model, TEXT)
    return nn.Decoder(model, weights, **options), model.predict(weights, TEXT)


def test_a_cache_shrinks_once_its_long_row_has_left():
    decoder, whole = attending(capacity=4)
    both = decoder.prefill([TEXT[0, :20], TEXT[1, :5]])[1]
    other = decoder.prefill(TEXT[2:, :3])[1]
    assert decoder.gathered([(other, 0), (both, 0)]).capacity == 32
    short = decoder.gathered([(other, 0), (both, 1), (other, 0)])
    assert short.capacity == 8
    places = [2, 1, 2], [3, 5, 3]
    assert_close(decoder.step(TEXT[places], short)[0], whole[places])


@pytest.mark.parametrize("seed", range(4))
def test_a_cached_step_has_the_bits_of_the_recomputed_one(seed):
    causal_models.check(seed)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_every_causal_layer(name, masked):
    model = language_model([LAYERS[name](np.random.default_rng(4))], masked)
    ids = TEXT.copy()
    ids[2, [0, 1, 18]] = 0
    weights = random_weights(model, ids)
    found = decoded(nn.Decoder(model, weights, capacity=4), ids, LENGTHS, 3)
    assert_close(found, model.predict(weights, ids)[PLACES])


def test_xla_agrees_within_rounding():
    attend = nn.MultiHeadAttention(2, kv_heads=1, rotary=100, causal=True)
    model = language_model([attend, nn.GRU(4, return_sequences=True)])
    weights = random_weights(model, TEXT)
    wanted = model.predict(weights, TEXT)[PLACES]
    with rv.use_backend("xla"):
        assert_close(decoded(nn.Decoder(model, weights), TEXT, LENGTHS, 3), wanted)


def test_half_types_lose_nothing_between_steps():
    layers = [nn.LSTM(WIDTH, return_sequences=True), nn.MultiHeadAttention(2, causal=True)]
    model = language_model(layers).mixed_precision(rv.bfloat16)
    weights = random_weights(model, TEXT)
    with rv.use_backend("native"):
        found = decoded(nn.Decoder(model, weights), TEXT, LENGTHS, 3)
        assert np.array_equal(found, model.predict(weights, TEXT)[PLACES])


def test_steps_write_the_cache_in_place_and_compile_once():
    with rv.use_backend("native"):
        decoder, _ = attending()
        _, state = decoder.prefill(TEXT[:, :1])

        def addresses():
            return [np.asarray(x).ctypes.data for x in rv.tree.leaves(state._memory.cached)]

        before, compiled = addresses(), rv.compile_stats()
        for step in range(1, 20):
            _, state = decoder.step(TEXT[:, step], state)
        assert addresses() == before and len(before) == 2
        assert rv.compile_stats() == compiled


def test_counted_positions_go_on_from_the_state():
    model, ids = nn.Input("ids") >> nn.TokenPositions(1), np.array([[7, 1, 7, 9]])
    decoder = nn.Decoder(model, model.init(ids))
    assert decoder.step([9], decoder.prefill(ids[:, :3])[1])[0].tolist() == [4]


def shared_twice():
    layer = nn.GRU(3, return_sequences=True)
    return X >> layer >> layer


OTHER_MODELS = {
    "last state": lambda: X >> nn.LSTM(4) >> nn.Dense(2),
    "last step": lambda: X >> nn.Conv(2, 3, padding="causal") >> nn.Lambda(lambda x: x[:, -1] * 2),
    "tuple": lambda: X >> nn.LSTM(8, return_sequences=True, return_state=True),
    "dict": lambda: nn.outputs({"all": X >> nn.Dense(1), "last": X >> nn.GRU(2)}),
    "shared": shared_twice,
    "declared": lambda: nn.Input("x", (8, 3)) >> nn.GRU(2, return_sequences=True),
    "no state": lambda: X >> nn.Lambda(lambda x: x.at[..., 0].set(1) + rv.ones_like(x)),
    "frames": lambda: (
        X
        >> nn.Lambda(lambda x: x[..., None])
        >> nn.Conv(2, 2, padding=((1, 0), (1, 1)))
        >> nn.ConvLSTM(2, 2, return_sequences=True)
    ),
}


@pytest.mark.parametrize("name", OTHER_MODELS)
def test_models_of_other_forms(name):
    model, x = OTHER_MODELS[name](), normal(2, 8, 3)
    weights = random_weights(model, x)
    decoder = nn.Decoder(model, weights)
    output, _ = decoder.step(x[:, 7], decoder.prefill(x[:, :7])[1])
    wanted = rv.tree.map(lambda y: y[:, -1] if y.ndim > 2 else y, model.predict(weights, x))
    rv.tree.map(assert_close, output, wanted)


def test_an_encoder_runs_once_and_its_result_travels_with_the_rows():
    source, mask, target = nn.Input("source"), nn.Input("mask"), nn.Input("target")
    encoded = nn.Bidirectional(nn.GRU(3, return_sequences=True))(source, mask=mask)
    y = nn.GRU(6, return_sequences=True)(target, initial_state=encoded >> nn.GlobalAvgPool())
    model = nn.Residual(nn.MultiHeadAttention(2))(y, encoded)
    whole = {"source": normal(2, 5, 3), "mask": np.arange(5) < np.array([[5], [2]])}
    whole["source"][1, 2:] = np.nan
    x = normal(2, 4, 3)
    weights = random_weights(model, whole | {"target": x})
    decoder = nn.Decoder(model, weights, context=["source", "mask"])
    _, state = decoder.prefill(whole | {"target": x[:, :3]})
    arguments = state._memory, state._context
    graph = rv.make_graph(lambda *a: decoder._advance(*a, {"target": x[:, 3:]}, None))
    assert sum(each.primitive.name == "scan" for each in graph(*arguments).walk()) == 1
    output, _ = decoder.step(x[::-1, 3], state.take([1, 0]))
    assert_close(output[::-1], model.predict(weights, whole | {"target": x})[:, -1])
    with pytest.raises(rv.UnsupportedError, match=r"'bidirectional_0'.*context="):
        nn.Decoder(model, weights).prefill(whole | {"target": normal(2, 5, 3)})


def test_a_prefill_goes_on_from_a_state_and_can_give_every_step():
    decoder, wanted = attending(capacity=8)
    first, state = decoder.prefill(TEXT[:, :4], every_step=True)
    assert_close(first, wanted[:, :4])
    rest, state = decoder.prefill([TEXT[0, 4:], TEXT[1, 4:5], TEXT[2, 4:9]], state, every_step=True)
    for row, found in enumerate(rest):
        assert_close(found, wanted[row, 4 : 4 + len(found)])
    assert state.positions.tolist() == [30, 5, 9]


def test_rows_join_and_leave_a_running_batch():
    decoder, wanted = attending(capacity=4)
    _, running = decoder.prefill([TEXT[0, :25], TEXT[1, :3]])
    _, new = decoder.prefill(TEXT[2:, :1])
    assert new.capacity < running.capacity
    output, state = decoder.step(TEXT[[2, 0, 0], [1, 25, 25]], new.join(running.take([0, 0])))
    assert_close(output, wanted[[2, 0, 0], [1, 25, 25]])
    assert (len(state), running.positions.tolist()) == (3, [25, 3])


@pytest.mark.parametrize("name", ["numpy", "native"])
def test_a_state_is_used_up_by_success_alone(name):
    with rv.use_backend(name):
        decoder, wanted = attending()
        _, state = decoder.prefill(TEXT[:, :1])
        with pytest.raises(IndexError):
            decoder.step([1, IDS, 1], state)
        with pytest.raises(rv.Error, match="more steps than the 30 of layer"):
            decoder.prefill(TEXT, state)
        assert_close(decoder.step(TEXT[:, 1], state)[0], wanted[:, 1])
        with pytest.raises(rv.Error, match="used up"):
            decoder.step(TEXT[:, 1], state)


class Own(nn.Layer):
    fn: object

    def apply(self, scope, x):
        return self.fn(scope, x)


def scanning(update, start=lambda x: rv.zeros_like(x[:, 0])):
    return Own(lambda scope, x: scope.scan(lambda s, v: (update(s, v, x),) * 2, start(x), x)[1])


NOT_CAUSAL = {
    "attention": nn.MultiHeadAttention(2),
    "reverse": nn.GRU(4, return_sequences=True, reverse=True),
    "both ways": nn.Bidirectional(nn.LSTM(2, return_sequences=True)),
    "same": nn.Conv(4, 3, padding="same"),
    "stride": nn.Conv(4, 2, padding="causal", strides=2),
    "pool": nn.GlobalAvgPool(),
    "group norm": nn.GroupNorm(2),
    "running sum": nn.Lambda(lambda x: rv.cumulative_sum(x, axis=1)),
    "flip": nn.Lambda(lambda x: x[:, ::-1]),
    "first": nn.Lambda(lambda x: x - x[:, :1]),
    "last": nn.Lambda(lambda x: x - x[:, -1:]),
    "rows": nn.Lambda(lambda x: x - rv.mean(x, axis=0)),
    "length": nn.Lambda(lambda x: x / x.shape[1]),
    "when long": nn.Lambda(lambda x: x * 2 if x.shape[1] > 512 else x),
    "up to three": nn.Lambda(lambda x: x / min(x.shape[1], 3)),
    "when single": nn.Lambda(lambda x: x * 2 if x.shape[1] == 1 else x),
    "when even": nn.Lambda(lambda x: x * (1 + x.shape[1] % 2)),
    "a feature by length": nn.Lambda(lambda x: x[..., min(x.shape[1], 2), None]),
    "a constant by length": nn.Lambda(lambda x: x + np.full(4, min(x.shape[1], 2), "f")),
    "arange": nn.Lambda(lambda x: x + rv.arange(x.shape[1])[:, None]),
    "table": nn.Lambda(lambda x: x + np.eye(8, 4, dtype="f")[: x.shape[1]]),
    "weights": Own(lambda scope, x: x + scope.param("p", x.shape[1:], "ones")),
    "beside a state": Own(
        lambda s, x: s.apply("g", nn.GRU(4, True), x) + rv.max(x, axis=1)[:, None]
    ),
    "last state": Own(lambda s, x: x + s.apply("g", nn.GRU(4), x)[:, None]),
    "own start": scanning(lambda s, v, x: s + v, lambda x: x[:, -1]),
    "closure": scanning(lambda s, v, x: s + v + x[:, -1]),
    "scanned rows": scanning(lambda s, v, x: s + rv.sum(v, axis=0)),
    "own attention": nn.Lambda(lambda x: nn.functional.attention(*[x[:, :, None]] * 3)[:, :, 0]),
}


@pytest.mark.parametrize("name", NOT_CAUSAL)
def test_a_layer_with_no_stepwise_form_is_named(name):
    model = X >> nn.GRU(4, True) >> NOT_CAUSAL[name].copy(name="culprit") >> nn.Dense(2)
    x = normal(2, 6, 3)
    with pytest.raises(rv.UnsupportedError, match=r"'culprit' .* cannot be run a step at a time"):
        nn.Decoder(model, model.init(x)).prefill(x)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda d, s: d.step(s, [1, 2, 3]), "the input first"),
        (lambda d, s: d.step([1, 2], s), "One step of this state"),
        (lambda d, s: d.step(TEXT[:, :1], s), r"step takes \(batch, ...\)"),
        (lambda d, s: d.prefill([1, 2, 3]), "batch, steps"),
        (lambda d, s: d.prefill([[1], []]), "example 1"),
        (lambda d, s: attending()[0].step([1, 2, 3], s), "another Decoder"),
        (lambda d, s: s.join(attending()[0].prefill(TEXT)[1]), "one decoder"),
        (lambda d, s: s.take([3]), "3"),
        (lambda d, s: s.take([]), "one or more"),
        (lambda d, s: attending(context="text"), "text"),
        (lambda d, s: attending(context="ids")[0].prefill(TEXT), "inputs with steps"),
        (lambda d, s: attending(capacity=0), "capacity"),
        (lambda d, s: nn.Decoder(X >> nn.Dense(1), d._weights).prefill(normal(1, 2, 3)), "not fit"),
    ],
)
def test_mistakes(mistake, words):
    decoder, _ = attending()
    with pytest.raises(rv.Error, match=words):
        mistake(decoder, decoder.prefill(TEXT[:, :2])[1])


def test_scope_scan_trains_like_a_loop_over_the_kept_steps():
    model = causal_models.Average(name="a")(X, mask=nn.Input("mask"))
    x, mask = normal(1, 4, 2), np.array([[True, False, True, True]])
    weights, apply = random_weights(model, {"x": x, "mask": mask}), model.build()[1]
    x[0, 1] = np.nan

    def by_hand(params):
        rate, mean = rv.sigmoid(params["a"]["rate"]), 0
        for step in x[0, mask[0]]:
            mean = rate * mean + (1 - rate) * step
        return rv.sum(mean)

    def scanned(params):
        return rv.sum(apply(weights.merge(params=params), {"x": x, "mask": mask})[:, -1])

    rv.tree.map(assert_close, *(rv.value_and_grad(f)(weights.params) for f in (scanned, by_hand)))
