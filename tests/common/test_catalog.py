"""Writers that go on after their folder was removed, which an object store allows."""

import contextlib
import random

import fsspec
import pytest

from shoal.common.checkpoint_format import layout, manifest
from shoal.common.checkpoint_format.catalog import Catalog
from shoal.common.checkpoint_format.layout import Entry

FILES = manifest.Files({"a.safetensors": "", "b.safetensors": ""})


@pytest.fixture
def catalog(tmp_path):
    return Catalog(fsspec.filesystem("memory"), str(tmp_path))


def put(catalog, entry, name):
    with catalog.writing(f"{entry.folder}/{name}") as file:
        file.write(b"values")


def saving(catalog, entry):
    """Pauses after each file."""
    with catalog.adding(entry):
        for name in FILES.checksums:
            put(catalog, entry, name)
            yield
        catalog.commit(entry, manifest.seal(FILES))


def save(catalog, step, name="", keep=2):
    entry = Entry.new(0, (step, 0), name)
    for _ in saving(catalog, entry):
        pass
    catalog.prune(entry, keep)
    return entry


def test_a_writer_whose_draft_was_pruned_commits_nothing(catalog):
    next(late := saving(catalog, Entry.new(0, (1, 0))))
    good = save(catalog, 1)
    next(late)
    with pytest.raises(FileNotFoundError, match="was removed while it was being written"):
        next(late)
    assert catalog.all() == [good]


def test_making_room_leaves_no_late_file_without_its_draft(catalog):
    next(late := saving(catalog, entry := Entry.new(0, (1, 0))))
    catalog.remove_unfinished()
    assert catalog.names_in(entry.folder) == [layout.DRAFT]
    next(late)
    assert catalog.is_empty()


@pytest.mark.parametrize("name", ["", "best"])
@pytest.mark.parametrize("has_manifest", [False, True])
def test_a_late_file_takes_no_whole_checkpoints_place(catalog, name, has_manifest):
    good, late = save(catalog, 1, name), Entry.new(0, (2, 0), name)
    put(catalog, late, "b.safetensors")
    if has_manifest:
        with catalog.writing(f"{late.folder}/{layout.MANIFEST}") as file:
            file.write(manifest.seal(FILES))
    assert [save(catalog, 3), late, good] == catalog.all()
    assert {save(catalog, 4, name), save(catalog, 5)} <= set(catalog.all())
    assert not {late, good} & set(catalog.all())


def test_one_that_lacks_its_frozen_weights_takes_no_whole_checkpoints_place(catalog):
    good, frozen = save(catalog, 1), {"a.safetensors": manifest.FrozenFile("gone", ["weight"])}
    with catalog.adding(entry := Entry.new(0, (2, 0))):
        catalog.commit(entry, manifest.seal(manifest.Files({}, frozen)))
    assert [save(catalog, 3), entry, good] == catalog.all()


@pytest.mark.parametrize("seed", range(20))
def test_whatever_late_writers_do_the_newest_whole_checkpoints_stay(catalog, seed):
    chance, writers, saved = random.Random(seed), [], []
    for step in range(30):
        name = chance.choice(["", "", "best"])
        if chance.random() < 0.4:
            saved.append(save(catalog, step, name))
        else:
            next(writer := saving(catalog, Entry.new(0, (step, 0), name)))
            writers.append((writer, chance.choice([1, 2])))
        if writers and saved and saved[-1].position[0] == step:
            late, pauses = writers[chance.randrange(len(writers))]
            with contextlib.suppress(FileNotFoundError):
                for _ in range(pauses):
                    next(late, None)
        for name, kept in (("", 2), ("best", 1)):
            assert all(map(catalog.is_whole, [e for e in saved if e.name == name][-kept:]))
