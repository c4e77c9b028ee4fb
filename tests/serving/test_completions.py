"""Writing, through the official client."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

import ranvier as rv
from ranvier import pretrained
from ranvier.pretrained.generation import batch
from ranvier.serving import limits, writing
from tests.pretrained.test_generation import BYTES, THEIR_BYTES
from tests.pretrained.tiny import saved
from tests.serving.servers import running, until

# The client has deprecated /v1/completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

CONTEXT = 300  # Past the first size of the cache.
CHAT = [{"role": "system", "content": "Be\nbrief."}, {"role": "user", "content": "Über 川?"}]


@pytest.fixture(scope="module")
def writer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("writer")
    sizes = {"n_positions": CONTEXT, "n_embd": 8, "n_layer": 1, "n_head": 1, "vocab_size": 258}
    saved(folder, "GPT2LMHeadModel", bos_token_id=256, eos_token_id=257, **sizes)
    THEIR_BYTES.save_pretrained(folder)
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}>"
    (folder / "chat_template.jinja").write_text(template)
    return pretrained.load(folder)


@pytest.fixture(scope="module")
def client(writer):
    with running(writer) as client:
        yield client


@pytest.fixture(scope="module")
def official(client):
    with client.openai() as official:
        yield official


@pytest.fixture
def gate(monkeypatch):
    """Each step of the running batch waits for its `release`."""
    gate, step = threading.Semaphore(0), batch.Batch.step

    def gated(self):
        # Reading a prompt ends in a step of its own.
        assert not self._members[0].tokens or gate.acquire(timeout=60)
        return step(self)

    monkeypatch.setattr(batch.Batch, "step", gated)
    yield gate
    gate.release(10_000)


def test_a_crowd_gets_each_direct_calls_text_and_compiles_nothing(official, writer):
    lengths = [1, 3, 17, 20, 40, 70, 130, 250, 257, 280] * 2
    asks = [
        {"prompt": ("river " * 50)[:n], "max_tokens": 20 - i % 7, "temperature": i % 2, "seed": i}
        for i, n in enumerate(lengths)
    ]
    before = rv.compile_stats()
    with ThreadPoolExecutor(len(asks)) as pool:
        answers = list(pool.map(lambda ask: official.completions.create(model="m", **ask), asks))
    assert rv.compile_stats() == before
    assert [each.choices[0].text for each in answers] == [writer.generate(**ask) for ask in asks]


def test_chat_whole_and_streamed(official, writer):
    options = {"temperature": 1.5, "top_p": 0.9, "seed": 4}
    text = writer.generate(CHAT, max_tokens=30, **options)
    parts = [{"type": "text", "text": each} for each in ("Be", "brief.")]
    options |= {"model": "m", "messages": [{"role": "developer", "content": parts}, CHAT[1]]}
    whole = official.chat.completions.create(max_tokens=30, frequency_penalty=0, **options)
    [choice], usage = whole.choices, whole.usage
    assert (choice.message.content, choice.finish_reason) == (text, "length")
    read = len("system: Be\nbrief.user: Über 川?>".encode()) + 2
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (
        read,
        30,
        read + 30,
    )
    type(whole).model_validate(whole.to_dict())

    options |= {"max_completion_tokens": 30, "stream_options": {"include_usage": True}}
    *chunks, last = official.chat.completions.create(stream=True, **options)
    assert "".join(each.choices[0].delta.content for each in chunks) == text
    assert [each.choices[0].finish_reason for each in chunks[-2:]] == [None, "length"]
    assert (chunks[0].choices[0].delta.role, last.choices, last.usage) == ("assistant", [], usage)
    with official.chat.completions.stream(**options) as stream:
        assert "".join(x.delta for x in stream if x.type == "content.delta") == text

    again = official.chat.completions.create(
        model="m", messages=[*CHAT, choice.message.model_dump()], max_tokens=1
    )
    assert again.usage.prompt_tokens > read


def test_several_prompts_ids_choices_and_stops(official, writer):
    ids = [BYTES.encode(each).ids for each in ("ab", "c")]
    answer = official.completions.create(model="m", prompt=ids, n=2, temperature=1, seed=5)
    expected = [writer.generate(p, 16, 1, seed=seed) for p in ("ab", "c") for seed in (5, 6)]
    assert [each.text for each in answer.choices] == expected
    assert answer.usage.prompt_tokens == 3

    stop = next(x for x in expected[0][2:] if x.isascii())
    options = {"model": "m", "prompt": "ab", "temperature": 1, "seed": 5, "stop": stop}
    chunks = [each.choices[0] for each in official.completions.create(stream=True, **options)]
    assert "".join(each.text for each in chunks) == expected[0].partition(stop)[0]
    assert chunks[-1].finish_reason == "stop"


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"logprobs": True}, "'logprobs'"),
        ({"logprobs": 0}, "'logprobs'"),
        ({"presence_penalty": 0.5}, "'presence_penalty'"),
        ({"tools": [{"type": "function"}]}, "'tools'"),
        ({"response_format": {"type": "json_object"}}, "'response_format'"),
        ({"stream_options": {"include_usage": True}}, "needs stream"),
        ({"max_tokens": 2, "max_completion_tokens": 3}, "differ"),
        ({"max_tokens": CONTEXT, "stream": True}, "context of 300"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"temperature": "1"}, "temperature"),
        ({"n": 17}, "n:"),
        ({"stop": [""]}, "stop"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages.0.role"),
        ({"messages": [{"role": "user", "content": "a" * CONTEXT}]}, "context is 300"),
        ({"messages": [{"role": "user", "content": [{"image_url": {}}]}]}, "'image_url'"),
    ],
)
def test_what_is_refused(client, fields, words):
    answer = client.ask("/v1/chat/completions", {"model": "m", "messages": CHAT} | fields)
    assert answer.status == 400
    assert words in answer.error


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_stops_its_text(client, gate, stream):
    made, left = "ranvier_generated_tokens_total", 'ranvier_requests_total{route="%s",status="499"}'
    before = [client.metric(x) for x in (made, left % "/v1/completions", "ranvier_cancelled_total")]
    ask = {"model": "m", "prompt": "a", "max_tokens": 200, "stream": stream}
    with client.opened("/v1/completions", ask):
        until(lambda: client.metric(made) > before[0])
    until(lambda: client.metric(left % "/v1/completions") > before[1])
    gate.release(1000)
    until(lambda: client.metric("ranvier_cancelled_total") > before[2])
    assert client.metric(made) <= before[0] + 2


def test_a_text_joins_and_ends_while_one_that_nobody_reads_goes_on(client, writer, gate):
    gate.release(2)
    expected, made = writer.generate("b", 3), client.metric("ranvier_generated_tokens_total")
    ask = {"model": "m", "prompt": "a", "max_tokens": 200, "stream": True}
    with client.opened("/v1/completions", ask), ThreadPoolExecutor() as pool:
        until(lambda: client.metric("ranvier_generated_tokens_total") > made)
        short = pool.submit(
            client.ask, "/v1/completions", {"model": "m", "prompt": "b", "max_tokens": 3}
        )
        until(lambda: client.metric("ranvier_queue_length") == 1)
        gate.release(3)
        assert short.result().body["choices"][0]["text"] == expected
        gate.release(1000)
        until(lambda: client.metric("ranvier_generated_tokens_total") == made + 203)


def test_a_full_queue_is_a_429_and_what_was_accepted_is_answered(client, official, gate):
    ask = {"model": "m", "prompt": "a", "max_tokens": 2, "n": limits.CHOICES}
    made = client.metric("ranvier_generated_tokens_total")
    with ThreadPoolExecutor(5) as pool:
        accepted = [pool.submit(client.ask, "/v1/completions", ask)]
        until(lambda: client.metric("ranvier_generated_tokens_total") == made + limits.WRITING)
        accepted += [pool.submit(client.ask, "/v1/completions", ask) for _ in range(4)]
        until(lambda: client.metric("ranvier_queue_length") == limits.WAITING_TO_WRITE)
        with pytest.raises(openai.RateLimitError) as raised:
            official.completions.create(**ask)
        gate.release(1000)
    assert raised.value.response.headers["retry-after"] == "1"
    assert [each.result().status for each in accepted] == [200] * 5


def test_a_text_that_fails_does_so_alone_and_logs_no_prompt(client, writer, monkeypatch, caplog):
    def next_token(self, logits, original=batch.Completion.next_token):
        if self.sampling.seed == 1 and len(self.tokens) == 8:
            raise RuntimeError(BYTES.decode(self.prompt))
        return original(self, logits)

    ask = {"model": "m", "prompt": "secret", "max_tokens": 40, "temperature": 1}
    expected = writer.generate("secret", 40, 1)
    monkeypatch.setattr(writing.Completion, "next_token", next_token)
    with ThreadPoolExecutor() as pool:
        asks = [ask, ask | {"seed": 1, "stream": True}]
        good, bad = pool.map(lambda each: client.ask("/v1/completions", each), asks)
    assert good.body["choices"][0]["text"] == expected
    *_, error, done, _ = bad.body.split("\n\n")
    assert json.loads(error.removeprefix("data: "))["error"]["type"] == "server_error"
    assert done == "data: [DONE]"
    assert "RuntimeError" in caplog.text
    assert "secret" not in caplog.text + error
