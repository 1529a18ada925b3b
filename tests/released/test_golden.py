"""The bits of the first release. A change that fails here has changed every user's result."""

import pytest

from tests.harness import python

GOLDEN = {
    "order": "a8033660602a4550",
    "loading": "ff1b2c6e47cdc001",
    "stream": "d8e7ab31adcc49ea",
    "computing": "2c3b331e09e8919c",
    "tree": "cdaa3ee4fbbd71c1",
}


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("kind", GOLDEN)
def test_the_weights_are_those_of_the_first_release(lab, kind, workers):
    trial = lab.start(python("golden.py", kind), workers=workers, min_workers=workers)
    assert trial.result().startswith(GOLDEN[kind])
