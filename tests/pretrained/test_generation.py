"""`generate` and `stream` on tiny random models, and on SmolLM2, which is downloaded once."""

import pickle
import shutil
import sys

import numpy as np
import pytest
import tokenizers
import torch
import transformers

import ranvier as rv
from ranvier import nn, pretrained
from ranvier.pretrained.generation import batch, chat, prompts
from ranvier.pretrained.generation.sampling import Sampling, choose
from ranvier.pretrained.generation.transcript import Transcript
from ranvier.pretrained.repository import Files
from tests.backends.native.targets import TARGETS
from tests.nn.causal_models import compiling_for
from tests.pretrained.tiny import edit_json, saved

CONTEXT = 48
PROMPTS = ["A river", "x", "Über den Fluß, 川"]
CHAT = [{"role": "user", "content": "<é>"}]


def byte_tokenizer():
    """A token for each byte, so that most characters take several."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE(dict(zip(alphabet, range(256), strict=True)), [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    return tokenizer


BYTES = byte_tokenizer()
THEIR_BYTES = transformers.TokenizersBackend(
    tokenizer_object=byte_tokenizer(), bos_token="<s>", eos_token="</s>"
)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("writer")
    sizes = {"n_positions": CONTEXT, "n_embd": 16, "n_layer": 1, "n_head": 2, "vocab_size": 258}
    saved(folder, "GPT2LMHeadModel", bos_token_id=256, eos_token_id=257, **sizes)
    THEIR_BYTES.save_pretrained(folder)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "writer")


@pytest.fixture(scope="module")
def writer(original):
    return pretrained.load(original)


def their_tokens(folder, prompt, count):
    ids = torch.tensor([BYTES.encode(prompt).ids])
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return model.generate(ids, max_new_tokens=count, do_sample=False)[0, ids.shape[1] :].tolist()


@pytest.mark.parametrize("penalty", [1.0, 1.7])
def test_greedy_text_is_that_of_transformers(folder, penalty):
    edit_json(folder / "generation_config.json", repetition_penalty=penalty)
    wanted = [BYTES.decode(their_tokens(folder, prompt, 12)) for prompt in PROMPTS]
    assert pretrained.load(folder).generate(PROMPTS, max_tokens=12) == wanted


def test_any_end_token_of_the_generation_configuration_ends_a_text(folder):
    edit_json(folder / "generation_config.json", repetition_penalty=3.0)
    tokens = their_tokens(folder, "A river", 6)
    edit_json(folder / "generation_config.json", eos_token_id=[257, tokens[-1]])
    wanted = BYTES.decode(tokens[: tokens.index(tokens[-1])])
    assert wanted and pretrained.load(folder).generate("A river") == wanted


def test_a_seed_gives_one_text_alone_in_a_batch_and_in_a_stream(original, monkeypatch):
    monkeypatch.setattr(batch, "_MOST_ROWS", 3)  # So that some wait, and join later.
    # The long ones reach the end of the context, each at its own step.
    texts = ["long " * 9, *PROMPTS, "longer " * 6]
    options = {"max_tokens": 10, "temperature": 1.5, "top_k": 100, "top_p": 0.9, "seed": 7}
    with rv.use_backend("native"):
        writer = pretrained.load(original)
        together = writer.generate(texts, **options)
        assert together == [writer.generate(text, **options) for text in texts]
        assert together == ["".join(writer.stream(text, **options)) for text in texts]
        assert together[1] != writer.generate(texts[1], **options | {"seed": 8})
        with compiling_for(TARGETS[-1]):
            assert together[1] == pretrained.load(original).generate(texts[1], **options)


def test_prompts_come_in_any_ordered_collection(writer):
    wanted = writer.generate(PROMPTS, 2)
    for kind in (tuple, iter, np.array):
        assert writer.generate(kind(PROMPTS), 2) == wanted
    assert writer.generate([]) == []


def test_a_model_that_has_written_can_be_pickled(writer):
    wanted = writer.generate("x", 3)
    assert pickle.loads(pickle.dumps(writer)).generate("x", 3) == wanted


def test_texts_join_and_leave_between_tokens(writer):
    def started():
        how = [Sampling(1.0, 50, 1.0, seed) for seed in range(5)]
        return [prompts.completions(writer._source, ["ab"], 6, each, ())[0] for each in how]

    decoder, alone, mixed = nn.Decoder(writer.model, writer.weights), started(), started()
    for each in alone:
        list(batch.write(decoder, [each]))
    running = batch.Batch(decoder)
    for each in mixed:
        running.join(each)
        running.step()
        if each is mixed[2]:
            running.leave(mixed[1])
    while running:
        running.step()
    del alone[1].tokens[3:]
    assert [each.tokens for each in mixed] == [each.tokens for each in alone]


def test_a_stop_string_ends_a_text_before_it(writer):
    options = {"max_tokens": 30, "temperature": 1.0}
    whole = writer.generate("x", **options)
    stop = whole[9:12]
    assert writer.generate("x", stop=stop, **options) == whole[: whole.index(stop)]
    assert "".join(writer.stream("x", stop=["never", stop], **options)) == whole.split(stop)[0]


@pytest.mark.parametrize(
    ("text", "stops", "pieces"),
    [
        ("é川🌊!", [], ["é", "川", "🌊", "!"]),
        ("a川b川川c", ["川川"], ["a", "川b"]),
        ("aaab", ["aab"], ["a"]),
        ("abcd", ["bcx", "cd"], ["a", "b"]),
        ("an en", ["end"], ["a", "n", " ", "en"]),
    ],
)
def test_pieces_are_whole_characters_and_never_part_of_a_stop(text, stops, pieces):
    transcript = Transcript(BYTES.decode, BYTES.encode("川").ids, stops)
    found = [transcript.add(id_) for id_ in BYTES.encode(text).ids if not transcript.is_stopped]
    assert list(filter(None, [*found, transcript.finish()])) == pieces


def test_a_text_that_goes_on_keeps_the_space_before_its_first_word():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁a": 0, "▁b": 1}, "▁a"))
    tokenizer.decoder = tokenizers.decoders.Metaspace()
    tokenizer.add_special_tokens(["<s>"])
    for before, wanted in [([0], " b a"), ([], "b a")]:
        transcript = Transcript(tokenizer.decode, before, [])
        assert "".join(map(transcript.add, [1, 2, 0])) == wanted


@pytest.mark.parametrize(("top_k", "top_p"), [(None, None), (3, None), (None, 0.7), (4, 0.8)])
def test_tokens_are_drawn_with_the_chances_of_transformers(top_k, top_p):
    logits = np.array([0.5, -np.inf, 2.0, 1.0, -1.0, 1.5, 0.0], np.float32)
    scores = torch.tensor(logits[None] / 1.5)
    scores = transformers.TopKLogitsWarper(top_k or 7)(None, scores)
    wanted = transformers.TopPLogitsWarper(top_p or 1.0)(None, scores).softmax(-1)[0].numpy()
    how = Sampling.checked(1.5, top_k, top_p, seed=3)
    with rv.use_backend("native"):
        drawn = [choose(logits, how, count) for count in range(3000)]
    shares = np.bincount(drawn, minlength=7) / 3000
    assert np.array_equal(shares > 0, wanted > 0)
    np.testing.assert_allclose(shares, wanted, atol=0.03)
    assert drawn[:10] == [choose(logits, how, count) for count in range(10)]  # On `numpy`.


@pytest.mark.parametrize("options", [(1e-300, None, None), (1e300, 1, None), (1.0, None, 1e-300)])
def test_extreme_settings_take_the_likeliest_token(options):
    logits = np.array([0.5, 200.0, 1.0], np.float32)
    assert choose(logits, Sampling.checked(*options, seed=-1), 0) == 1


def test_logits_that_are_not_finite_are_an_error():
    with pytest.raises(rv.Error, match="not finite"):
        choose(np.array([1.0, np.nan], np.float32), Sampling.checked(0, None, None, 0), 0)


TEMPLATES = [
    "{{ bos_token }}\n  {% for m in messages %}\n{{ m.content }}{{ eos_token }}\n  {% endfor %}\n"
    "{% if add_generation_prompt and tools is none %}>{% endif %}\n",
    "{% for m in messages %}{% generation %}{{ m | tojson }}{% endgeneration %}{% break %}"
    "{% endfor %}{{ strftime_now('%%') }}{{ pad_token }}",
]


@pytest.mark.parametrize("in_config", [False, True])
@pytest.mark.parametrize("template", TEMPLATES)
def test_a_chat_is_rendered_as_transformers_renders_it(folder, template, in_config):
    if in_config:
        named = [{"name": "tool_use", "template": "x"}, {"name": "default", "template": template}]
        edit_json(folder / "tokenizer_config.json", chat_template=named)
    else:
        (folder / "chat_template.jinja").write_text(template)
    wanted = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        CHAT * 2, add_generation_prompt=True
    )
    source = pretrained.load(folder)._source
    (completion,) = prompts.completions(source, [CHAT * 2], 1, None, ())
    assert completion.prompt == wanted["input_ids"]


@pytest.mark.parametrize(
    ("template", "complaint"),
    [
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{% for %}", "chat template failed"),
        ("{{ 'x' * 10**7 }}", "wrote 10,000,000 characters"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
    ],
)
def test_a_template_that_fails_or_leaves_its_sandbox_is_an_error(folder, template, complaint):
    (folder / "chat_template.jinja").write_text(template)
    with pytest.raises(rv.Error, match=complaint):
        pretrained.load(folder).generate(CHAT)


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS does not limit a process's memory.")
def test_a_template_cannot_take_much_memory(folder):
    (folder / "chat_template.jinja").write_text("{{ ('x' | center(2**31)) | length }}")
    with pytest.raises(rv.FormatError, match="too much memory"):
        pretrained.load(folder).generate(CHAT)


@pytest.mark.parametrize(
    "template",
    [
        "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}",
        "{{ 9 ** 99999999 > 0 }}",
    ],
)
def test_an_endless_template_is_stopped_and_the_next_works(template, monkeypatch):
    def rendered(text):
        return chat.render(Files("here", {"chat_template.jinja": text.encode()}, {}), CHAT)

    with monkeypatch.context() as patch:
        patch.setattr(chat, "_MOST_SECONDS", 0.2)
        with pytest.raises(rv.FormatError, match=r"did not end within 0\.2 seconds"):
            rendered(template)
    assert rendered("é\n{{ messages | length }}") == f"é\n{len(CHAT)}"


def test_a_sandbox_that_cannot_start_is_not_taken_for_a_slow_template(monkeypatch):
    monkeypatch.setattr(chat, "_idle", {})
    monkeypatch.setenv("PYTHONIOENCODING", "absent")  # Python stops as it starts.
    with pytest.raises(rv.FormatError, match=r"the process that renders it.*stopped"):
        chat.render(Files("here", {"chat_template.jinja": b"x"}, {}), CHAT)


@pytest.mark.parametrize(
    ("prompt", "options", "complaint"),
    [
        ("x" * (CONTEXT + 1), {}, "49 tokens, but the model's context is 48"),
        ("", {}, "no tokens"),
        (CHAT, {}, "no chat template"),
        (CHAT[0], {}, "A prompt is"),
        ({"a", "b"}, {}, "A prompt is"),
        ("\ud800", {}, "surrogate"),
        ([1, 2], {}, "A prompt is|one prompt"),
        ("x", {"max_tokens": 0}, "max_tokens"),
        ("x", {"temperature": -1}, "temperature"),
        ("x", {"top_k": 0}, "top_k"),
        ("x", {"top_p": 0}, "top_p"),
        ("x", {"seed": 2**64}, "seed"),
        ("x", {"stop": [""]}, "stop"),
    ],
)
def test_bad_input_is_refused_at_the_call(writer, prompt, options, complaint):
    for method in (writer.generate, writer.stream):
        with pytest.raises(rv.Error, match=complaint):
            method(prompt, **options)


def test_a_generation_setting_that_is_not_honoured_is_named(folder):
    edit_json(folder / "generation_config.json", no_repeat_ngram_size=2)
    with pytest.raises(rv.UnsupportedError, match="no_repeat_ngram_size"):
        pretrained.load(folder).generate("x")


def test_smollm2_gives_the_greedy_text_of_transformers():
    name, chat = (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        [{"role": "user", "content": "Name a river."}],
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokens = model.generate(**inputs, max_new_tokens=6)[0, inputs["input_ids"].shape[1] :]
    with rv.use_backend("native"):
        found = pretrained.load(name).generate(chat, max_tokens=6)
    assert found == tokenizer.decode(tokens, skip_special_tokens=True)
