"""Kernels that torch.compile builds with the C++ compiler, which takes a minute or two."""

import pytest

from tests import harness
from tests.training.test_models import check_kind


@pytest.mark.timeout(900)
def test_a_disturbed_run_equals_a_calm_one(lab, calm, monkeypatch):
    monkeypatch.setattr(harness, "PATIENCE", 400)
    check_kind(lab, calm, "compiled_by_inductor")
