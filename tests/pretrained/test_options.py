"""No option that transformers acts on passes unread."""

import inspect
import re

import pytest
import transformers

import ranvier as rv
from ranvier import pretrained
from ranvier.pretrained.architectures import BY_MODEL_TYPE
from ranvier.pretrained.configuration import Config
from tests.pretrained.tiny import BERT, assert_close, edit_json, output_of, saved

# These change no result of the heads that load, or `load` looks at them for every architecture.
HARMLESS = re.compile(
    r"_.*|summary_.*|pooler_.*|output_.*|use_cache|return_dict|chunk_size_feed_forward|qa_dropout"
    r"|pad_token_id|problem_type|sinusoidal_pos_embds|reorder_and_upcast_attn|encoder_stride"
    r"|initializer_range|embedding_size|add_cross_attention|is_encoder_decoder"
)
HEADS_THAT_GPT2_LACKS = {"num_labels", "classifier_dropout", "hidden_dropout"}


@pytest.mark.parametrize("model_type", BY_MODEL_TYPE)
def test_every_option_in_the_source_of_transformers_is_read(model_type):
    asked = set()

    class Noting(dict):
        def get(self, name, default=None):
            asked.add(name)
            return super().get(name, default)

        def __contains__(self, name):
            asked.add(name)
            return super().__contains__(name)

    class NotingConfig(Config):
        def __init__(self, source, options):
            super().__init__(source, Noting(options))

    architecture = BY_MODEL_TYPE[model_type]
    with pytest.MonkeyPatch.context() as patch:
        for module in ("configuration", "architectures.llama"):
            patch.setattr(f"ranvier.pretrained.{module}.Config", NotingConfig)
        for task in set(architecture.classes.values()):
            options = {"use_sliding_window": True, "num_hidden_layers": 1}
            architecture.build(NotingConfig("here", options), task)
    module = inspect.getmodule(getattr(transformers, next(iter(architecture.classes))))
    pattern = r'\bconfig(?:\.|, ")(\w+)'
    theirs = {
        x for x in re.findall(pattern, inspect.getsource(module)) if not HARMLESS.fullmatch(x)
    }
    assert len(theirs) > 5
    assert theirs - asked <= (HEADS_THAT_GPT2_LACKS if model_type == "gpt2" else set())


def test_a_null_flag_is_false(tmp_path):
    rope = {"rope_type": "yarn", "factor": 4.0, "beta_fast": None, "truncate": None}
    options = BERT | {"hidden_size": 24, "max_position_embeddings": 400, "rope_parameters": rope}
    theirs, ids = saved(tmp_path, "LlamaModel", **options), list(range(30))
    ours = pretrained.load(tmp_path)
    assert_close(ours.model.predict(ours.weights, [ids])[0], output_of(theirs, ids))


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": None},
        {"sliding_window": 4},
        {"attention_chunk_size": 4},
        {"hidden_size": None},
    ],
    ids=str,
)
@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_what_would_change_a_decoders_text_is_named(tmp_path, model_type, options):
    edit_json(tmp_path / "config.json", model_type=model_type, **options)
    with pytest.raises(rv.Error, match=next(iter(options))):
        pretrained.load(tmp_path)
