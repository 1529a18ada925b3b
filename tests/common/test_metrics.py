import json
import sys
import types

from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from shoal.common.control.messages import Metrics, Rewind
from shoal.common.job.lines import Follower
from shoal.common.job.store import JobFolder
from shoal.common.metrics.curves import MOST_POINTS, Curves
from shoal.common.metrics.writer import FILE, MetricsWriter
from shoal.controlplane.coordinator.metrics_relay import MetricsRelay


def line(step, *, is_repeat=False, **values):
    return Metrics(json.dumps(values | {"step": step}).encode(), is_repeat)


def logged(folder):
    return [tuple(json.loads(text).values()) for text in (folder / FILE).read_text().splitlines()]


def test_each_step_stands_once_whoever_writes(tmp_path):
    first, second = MetricsWriter(tmp_path), MetricsWriter(tmp_path)
    for entry in (line(0, a=1), line(1, a=2), line(1, a=3)):
        first.take(entry)
    with (tmp_path / FILE).open("a") as file:
        file.write('{"b": 9, "st')
    for step, values in ((0, {"a": 1}), (1, {"a": 3}), (1, {"b": 4}), (2, {"a": 5})):
        second.take(line(step, is_repeat=True, **values))
    first.take(line(1, a=6))  # It was frozen, and believes that it still leads.
    assert logged(tmp_path) == [(1, 0), (2, 1), (3, 1), (4, 1), (5, 2)]


def test_tensorboard_reads_what_a_resumed_job_has_kept(tmp_path, monkeypatch):
    # Its own switch for doing without TensorFlow, which takes ten seconds to import.
    monkeypatch.setitem(sys.modules, "tensorboard.compat.notf", types.ModuleType("notf"))
    metrics_writer = MetricsWriter(tmp_path)
    for step in range(300):
        metrics_writer.take(line(step, loss=step, huge=1e300, text="x"))
    MetricsWriter(tmp_path).take(Rewind(200))
    metrics_writer.take(line(200, loss=-1))
    assert [entry[-1] for entry in logged(tmp_path)] == list(range(201))
    events = EventAccumulator(str(tmp_path), size_guidance={"tensors": 0}).Reload()
    shown = [(e.step, make_ndarray(e.tensor_proto).item()) for e in events.Tensors("loss")]
    assert shown == [*((step, step) for step in range(200)), (200, -1)]
    assert sorted(events.Tags()["tensors"]) == ["huge", "loss"]


def test_a_writer_that_has_lost_its_copy_goes_on_from_the_stored_one(tmp_path):
    MetricsWriter(tmp_path / "stored").take(line(0, a=1))
    MetricsWriter(tmp_path / "copy", f"local://{tmp_path}/stored").take(line(1, a=2))
    assert logged(tmp_path / "copy") == [(1, 0), (2, 1)]


def test_a_follower_notices_a_file_that_was_cut_back_and_has_grown_again(tmp_path):
    (path := tmp_path / FILE).write_text("one\ntwo\n")
    follower = Follower(lambda: path.open("rb"))
    assert list(follower.read()) == [b"one", b"two"]
    path.write_text("one\nanother\n")
    assert list(follower.read()) == [b"one", b"another"]


def test_the_coordinator_keeps_what_it_cannot_write_and_says_so(tmp_path):
    (output := tmp_path / "output").write_text("in the way")
    relay = MetricsRelay(JobFolder(tmp_path), str(output))
    relay.take(line(0, a=1))
    assert "File exists" in relay.close()
    output.unlink()
    relay.take(line(1, a=2))
    assert (relay.close(), logged(output)) == ("", [(1, 0), (2, 1)])


def test_a_line_that_is_known_by_one_name_is_not_repeated(tmp_path):
    writer = MetricsWriter(tmp_path)
    writer.take(line(0, loss=1, seconds=2))
    for step in (0, 1):
        writer.take(Metrics(line(step, loss=1).line, is_repeat=True, known_by="loss"))
    lines = (tmp_path / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(text)["step"] for text in lines] == [0, 1]


def test_curves_stay_small_and_keep_every_spike_and_gap(tmp_path):
    values = {777: 1e30, 12_345: -5, 15_000: None, 15_001: None}
    lines = [line(step, loss=values.get(step, 1), text="x").line for step in range(20_000)]
    (path := tmp_path / FILE).write_bytes(b"\n".join([b"{cut", b"[]", *lines, b""]))
    curves = Curves(Follower(lambda: path.open("rb")))
    assert not curves.catch_up(0) and curves.catch_up(float("inf"))
    points = curves.by_name["loss"].points()
    assert list(curves.by_name) == ["loss"] and MOST_POINTS / 2 <= len(points) <= MOST_POINTS
    assert (min(p.least for p in points), max(p.most for p in points)) == (-5, 1e30)
    assert [p.non_finite_step for p in points if p.non_finite_step] == [15_000]
    assert sum(p.mean != 1 for p in points) == 2


def test_curves_read_only_what_is_new_unless_the_job_went_back(tmp_path):
    writer, curves = MetricsWriter(tmp_path), Curves(Follower(lambda: (tmp_path / FILE).open("rb")))

    def after(*entries):
        for entry in entries:
            writer.take(entry)
        assert curves.catch_up(float("inf"))
        return [point.mean for point in curves.by_name["a"].points()]

    assert after(line(0, a=1), line(1, a=2)) == [1, 2]
    (tmp_path / FILE).write_text((tmp_path / FILE).read_text().replace('"a": 1', '"a": 9'))
    assert after() == [1, 2] and after(line(2, a=3)) == [1, 2, 3]
    assert after(Rewind(1), line(1, a=5), line(2, a=6), line(3, a=7)) == [9, 5, 6, 7]
    assert after(Rewind(1)) == [9]
