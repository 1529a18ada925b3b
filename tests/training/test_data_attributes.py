"""What a framework's hooks change in the training data."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from shoal.errors import UsageError
from shoal.training.adapters.data_attributes import DataAttributes
from shoal.training.data.inputs import Data
from shoal.training.state.encoded import Encoded


def make():
    every = list(range(100))
    arrays = {"weights": np.ones(5000), "labels": torch.zeros(5000)}
    others = {"settings": {"p": 0}, "transform": None, "transforms": [abs], "file": None}
    dataset = SimpleNamespace(every=every, chosen=every, **arrays, **others)
    return dataset, DataAttributes(Data(dataset, 1))


def test_a_newcomer_gets_each_change_in_the_objects_that_its_script_holds():
    (ours, leader), (theirs, newcomer), feed = make(), make(), mock.Mock()
    held = theirs.settings, theirs.weights, theirs.labels
    with leader.watching(feed, "a hook"):
        ours.settings["p"], ours.weights[7], ours.labels.data[9], ours.chosen = 1, 3, 2, [4]
    newcomer.adopt(Encoded.of(leader.values(), "").decode())
    assert (held[0], held[1][7], held[2][9], theirs.chosen) == ({"p": 1}, 3, 2, [4])
    assert (len(theirs.every), feed.close.called) == (100, True)


def test_what_is_set_as_it_was_or_opened_on_first_use_is_no_change(tmp_path):
    (dataset, attributes), feed = make(), mock.Mock()
    with (tmp_path / "data").open("w") as file, attributes.watching(feed, "a hook"):
        dataset.file, dataset.labels[0] = file, 0
    assert (attributes.values(), feed.close.called) == ({}, False)


@pytest.mark.parametrize("change", ["transform = round", "transforms[0] = round"])
def test_code_cannot_be_carried(change):
    dataset, attributes = make()
    refusal = pytest.raises(UsageError, match=r"a hook changes dataset\.transform")
    with refusal, attributes.watching(mock.Mock(), "a hook"):
        exec(change, vars(dataset).copy(), vars(dataset))
