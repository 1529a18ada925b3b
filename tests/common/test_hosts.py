"""Lists of hosts, and the lease among them."""

import os
import resource

import pytest

from shoal.common.documents.text import MAX_SIZE
from shoal.common.job import hosts
from shoal.common.job.lease import FolderLease, Vacancy
from shoal.common.job.spec import Host
from shoal.common.job.store import JobFolder
from shoal.common.job.term import Term
from shoal.errors import UsageError

TWO = (Host("a", 4), Host("me@b.example", 2))


@pytest.mark.parametrize(
    "saved",
    [
        b"a:4\nme@b.example:2",
        b"\xef\xbb\xbf# GPUs\r\n\r\n  a  slots=4 # big\r\nme@b.example\tSLOTS = 2 max_slots=8\r\n",
        "a 4\r\nme@b.example\r\n".encode("utf-16"),
        b"a\nme@b.example\nA\n",
        b"# caf\xe9\ra : 4,me@b.example:2,\r",
    ],
)
def test_a_hostfile_as_people_save_it(tmp_path, saved):
    (tmp_path / "hosts").write_bytes(saved)
    assert hosts.read_hostfile(tmp_path / "hosts", default_slots=2) == TWO


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        ("a\n-oProxyCommand=x\n", "line 2: '-oProxyCommand=x' is not a host"),
        ("a;reboot", "is not a host"),
        ("fd00::1::2", "is not a host"),
        ("[fe80::1]:2", "is not a host"),
        ("a slots=many", "is not a host"),
        ("a:99999", "over the limit"),
        ("# none\n", "names no host"),
        ("a" * (MAX_SIZE + 1), "over the limit"),
    ],
    ids=range(8),
)
def test_a_bad_hostfile_is_refused(tmp_path, saved, cause):
    (tmp_path / "hosts").write_text(saved)
    with pytest.raises(UsageError, match=cause):
        hosts.read_hostfile(tmp_path / "hosts", 1)


def test_hosts_by_their_ipv6_addresses():
    listed = hosts.parse_list("[fd00::1]:4,FD00:0::1 slots=2,me@fd00::1:4,abc:3,[::1]", 1)
    expected = ("fd00::1", 6), ("me@fd00::1:4", 1), ("abc", 3), ("::1", 1)
    assert listed == tuple(Host(*host) for host in expected)


def test_discovery_counts_a_host_once_and_names_a_failure(tmp_path):
    line = "printf 'a:4\\r\\nme@b.example\\na:4\\n'"
    assert hosts.discover(line, 2, os.environ, str(tmp_path)) == TWO
    with pytest.raises(UsageError, match="status 3: no API"):
        hosts.discover("echo no API >&2; exit 3", 1, os.environ, str(tmp_path))
    (tmp_path / "my script").write_text("#!/bin/sh\necho a")
    with pytest.raises(UsageError, match="chmod"):
        hosts.discover("my script", 1, os.environ, str(tmp_path))


def test_one_contender_wins_a_term_and_the_last_holder_learns_of_it(tmp_path):
    (tmp_path / "terms").mkdir()
    first, second = FolderLease(JobFolder(tmp_path)), FolderLease(JobFolder(tmp_path))
    assert [first.claim(Term(1, "a")), second.claim(Term(1, "b"))] == [True, False]
    assert first.renew(Term(1, "a", beat=1))
    assert second.claim(Term(3, "b"))
    assert [first.renew(Term(1, "a", beat=2)), first.claim(Term(2, "a"))] == [False, False]
    assert first.read() == Term(3, "b")


def test_on_a_full_disk_the_holder_keeps_its_term(tmp_path):
    """With that limit, as on a full disk, a file can be made but not written."""
    (tmp_path / "terms").mkdir()
    lease, limits = FolderLease(JobFolder(tmp_path)), resource.getrlimit(resource.RLIMIT_FSIZE)
    assert lease.claim(held := Term(1, "a", wanted=2))
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            lease.claim(Term(2, "a"))
        is_held = lease.renew(Term(1, "a", beat=1))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (is_held, lease.read()) == (True, held)


def test_a_term_is_vacant_only_after_a_whole_timeout_without_renewal():
    now = 0.0
    vacancy, seen = Vacancy(3, lambda: now), []
    for now, beat in ((100, 0), (102.9, 0), (103, 1), (105.9, 1), (106, 1)):  # noqa: B007
        seen.append(vacancy.has_come(Term(1, hosts=("h",), beat=beat)))
    assert seen == [False, False, False, False, True]
