"""Set-up shared by the tests of checkpoints."""

import pytest

from tests.train.loops import quietly


@pytest.fixture
def run(tmp_path):
    def resumed(loop, epochs, batches=(0,), **options):
        return quietly(loop.checkpoint(tmp_path, **options), batches, epochs=epochs, resume=True)

    return resumed
