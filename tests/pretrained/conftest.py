import pytest

import ranvier as rv


@pytest.fixture(autouse=True)
def _interpreted():
    """Tiny models are done before they could compile. A test may still ask for another backend."""
    with rv.use_backend("numpy"):
        yield
