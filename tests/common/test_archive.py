import io
import os
import tarfile
from pathlib import Path

import pytest

from shoal.common.archive import add_file, extract
from shoal.errors import ShoalError


def pack(folder, *names):
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w|") as archive:
        for name in names:
            add_file(archive, folder / name, Path("inner", name))
    return stream.getvalue()


def test_files_keep_their_contents_times_and_privacy_and_links_become_files(tmp_path):
    (script := tmp_path / "run é.sh").write_text("true")
    script.chmod(0o4700)
    os.utime(script, (1e9, 1e9))
    (tmp_path / "soft").symlink_to(script)
    (tmp_path / "hard").hardlink_to(script)
    names = script.name, "soft", "hard"
    extract(io.BytesIO(pack(tmp_path, *names)), tmp_path / "there")
    copies = sorted((tmp_path / "there/inner").iterdir())
    assert [copy.name for copy in copies] == sorted(names)
    found = {(c.read_text(), c.lstat().st_mode, c.stat().st_mtime) for c in copies}
    assert found == {("true", 0o100700, 1e9)}


def test_a_file_that_is_cut_short_leaves_the_earlier_one(tmp_path):
    (tmp_path / "weights").write_bytes(bytes(100_000))
    (old := tmp_path / "there/inner/weights").parent.mkdir(parents=True)
    old.write_text("earlier")
    with pytest.raises(tarfile.ReadError):
        extract(io.BytesIO(pack(tmp_path, "weights")[:50_000]), tmp_path / "there")
    assert [(path, path.read_text()) for path in old.parent.iterdir()] == [(old, "earlier")]


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("../outside", tarfile.REGTYPE),
        ("a/../../outside", tarfile.REGTYPE),
        ("{}/outside", tarfile.REGTYPE),
        ("link", tarfile.SYMTYPE),
        ("link", tarfile.LNKTYPE),
        ("pipe", tarfile.FIFOTYPE),
    ],
)
def test_only_plain_files_within_the_target_are_taken(tmp_path, name, kind):
    member = tarfile.TarInfo(name.format(tmp_path))
    member.type, member.linkname = kind, ".."
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w") as archive:
        archive.addfile(member)
    with pytest.raises(ShoalError, match="is not a plain file within"):
        extract(io.BytesIO(stream.getvalue()), tmp_path / "there")
    assert not list(tmp_path.iterdir())
