"""A real encoder, from the Hub."""

import numpy as np
import transformers

import ranvier as rv
from ranvier import pretrained
from tests.pretrained.tiny import assert_close, output_of

NAME = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["A text.", "Ünïcödé 中文 🙂", "Another, longer text, which is padded to more steps. " * 2]


def test_it_matches_transformers_and_a_row_has_the_same_bits_in_any_batch():
    theirs = transformers.AutoModel.from_pretrained(NAME)
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    means = [output_of(theirs, ids).mean(0) for ids in tokenizer(TEXTS).input_ids]
    ours = pretrained.load(NAME)
    with rv.use_backend("native"):
        together, alone = ours.embed(TEXTS), ours.embed(TEXTS[0])
    assert together.dtype == np.float32
    assert_close(together, [mean / np.linalg.norm(mean) for mean in means])
    np.testing.assert_array_equal(together[0], alone)
    assert len(ours.tokenize(["word " * 1000], truncate=True)[0]) == 256
