"""The search by meaning, with the real encoder."""

import ranvier as rv
from examples import semantic_search


def test_the_search_finds_a_function_that_shares_no_word_with_the_query(run):
    with rv.use_backend("numpy"):  # So few texts are not worth compiling for.
        lines = run(semantic_search, modules=("shutil",)).splitlines()
    assert len(lines) == 5 and "shutil.rmtree" in lines[0]
