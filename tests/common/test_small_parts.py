import random
import sys
from collections import Counter

import pytest

from shoal.common.control.messages import ProgressReport
from shoal.common.job import log
from shoal.common.job.command import parse_command
from shoal.common.spawn.warm import python_call
from shoal.common.units import parse_duration
from shoal.controlplane.membership.goodput import Goodput
from shoal.errors import UsageError
from shoal.training.data.permutation import shuffled


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 107, 1024, 4099])
def test_a_shuffle_is_a_permutation_however_it_is_read(size):
    whole = shuffled(size, 0, size, (0, 0))
    assert sorted(whole) == list(range(size))
    assert shuffled(size, size // 3, size, (0, 0)) == whole[size // 3 :]
    assert size < 16 or shuffled(size, 0, size, (0, 1)) != whole


def test_every_order_is_about_as_likely():
    counts = Counter(tuple(shuffled(3, 0, 3, (0, epoch))) for epoch in range(300))
    assert sum((count - 50) ** 2 / 50 for count in counts.values()) < 20.5  # p = 0.001
    assert len(counts) == 6


def test_durations():
    texts = ["90", "500ms", "1h30m", "1.5 H", "2d"]
    assert list(map(parse_duration, texts)) == [90, 0.5, 5400, 5400, 172800]
    for text in ("", "-1s", "soon", "1x", "nan"):
        with pytest.raises(UsageError, match="not a duration"):
            parse_duration(text)


@pytest.mark.parametrize("count", [0, 1, 7, 500, 9999])
def test_the_tail_of_a_log_and_a_search_in_it(tmp_path, monkeypatch, count):
    monkeypatch.setattr(log, "FILE_SIZE", 400_000)
    monkeypatch.setattr(log, "_SEARCHED_AT_ONCE", 300_000)
    chance, path = random.Random(count), tmp_path / "log"
    lines = [
        log.Line(
            chance.choice(["worker-1", "worker-10"]),
            "out",
            "x " * chance.choice([0, 0, 9, 9, 150_000]) + chance.choice(["", "Needle"]),
        )
        for _ in range(40)
    ]
    follower, followed = log.LogReader.of(path), []
    for line in lines:
        log.append(path, [line])
        followed += follower.read() if chance.random() < 0.3 else ()
    assert [*followed, *follower.read()] == lines
    with max(path.iterdir()).open("a") as file:
        file.write("worker-1 out half a needle")
    for instance in (None, "worker-1"):
        reader = log.LogReader.of(path, instance)
        reader.keep_last(count)
        wanted = [line for line in lines if instance in (None, line.instance)]
        assert list(reader.read()) == wanted[max(len(wanted) - count, 0) :]
        found = reader.search("nEEdle", count + 1)
        hits = found.lines
        while found.earlier:
            hits = (found := reader.search("nEEdle", count + 1, found.earlier)).lines + hits
        assert hits == [line for line in wanted if "Needle" in line.text]
    monkeypatch.undo()
    whole = log.LogReader.of(path).search("", len(lines))
    at = chance.randrange(len(lines))
    newer = log.LogReader.of(path).search("", len(lines), after=whole.ends[at])
    assert (newer.lines, newer.adjoins) == (lines[at + 1 :], True)
    assert log.LogReader.of(path).skip(whole.ends[at], count) == whole.ends[: at + count + 1][-1]
    assert not log.LogReader.of(path).search("", len(lines), after=(99, 0)).adjoins


def test_a_search_sees_a_line_as_it_is_shown(tmp_path):
    log.append(tmp_path, [log.Line("worker-0", "out", "a \x1b[31mRed\x1b[0m [word]")])
    shown = "[worker-0] a red [word]"
    parts = [shown[start:end] for end in range(len(shown) + 1) for start in range(end)]
    texts = [*parts, "out", "31m", "worker-0 a"]
    assert [text for text in texts if log.LogReader.of(tmp_path).search(text, 1).lines] == parts


def test_a_log_keeps_its_newest_files(tmp_path, monkeypatch):
    monkeypatch.setattr(log, "FILE_SIZE", 1)
    for number in range(30):
        log.append(tmp_path, [log.Line("worker-0", "out", str(number))])
    kept = [int(line.text) for line in log.LogReader.of(tmp_path).read()]
    assert kept == list(range(30 - log.KEPT_FILES, 30))


def test_one_word_is_a_shell_line_only_if_it_needs_a_shell():
    assert parse_command(["python t.py --name 'a b'"]) == ("python", "t.py", "--name", "a b")
    assert parse_command(["echo", "$HOME; x"]) == ("echo", "$HOME; x")
    for line in ("a && b", "echo $HOME", "A=1 b", "exit 3"):
        assert parse_command([line])[:2] == ("sh", "-c")


@pytest.mark.parametrize(
    ("source", "flags", "is_warm"),
    [
        ("import torch", [], True),
        ("import shoal, os\nos.environ['A'] = '1'", ["-u"], True),
        ("import os\nos.environ['OMP_NUM_THREADS'] = '1'\nimport torch", [], False),
        ("import torch", ["-O"], False),
        ("print('no torch here')", [], False),
    ],
)
def test_a_start_is_warm_only_where_that_cannot_matter(tmp_path, source, flags, is_warm):
    (tmp_path / "train.py").write_text(source)
    assert bool(python_call([sys.executable, *flags, "train.py"], {}, str(tmp_path))) == is_warm
    assert python_call(["/bin/sh", "train.py"], {}, str(tmp_path)) is None


def test_goodput_counts_each_kept_step_once():
    def after(step, steps_done, seconds):
        return ProgressReport(step=step, steps_done=steps_done, seconds_in_steps=seconds)

    goodput = Goodput(None, 0.0, 0)
    goodput.observe("first", after(10, 10, 10.0))
    goodput.observe("newcomer", after(20, 5, 5.0))
    goodput.pass_time(25.0)
    assert goodput.share == 20 / 25
    resumed = Goodput(goodput.share, goodput.active_seconds, 20)
    resumed.observe("third", after(12, 2, 2.0))  # From the checkpoint of step 10.
    resumed.observe("third", after(30, 20, 20.0))
    resumed.pass_time(25.0)
    assert resumed.share == pytest.approx(30 / 50)
