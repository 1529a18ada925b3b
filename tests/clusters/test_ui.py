"""`shoal ui` in a real Chromium."""

import json
import os
import re
import signal
import sys
import time
import zipfile
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families

from shoal.client import submission
from shoal.common.job import history, log
from shoal.common.job.status import Event, State
from tests.acts import gate
from tests.clusters.kubernetes import SHOAL_IMAGE
from tests.clusters.page import (
    chromium,
    new_page,
    open_tab,
    press,
    request,
    see_a_failure_and_delete_it,
    served,
)
from tests.harness import python, shoal, wait_until

MARKUP = "<img src=x onerror=\"document.title='run'\">"
ENDLESS = f"""
import os, time, torch, shoal
class Ones(torch.utils.data.Dataset):
    def __len__(self):
        return 8
    def __getitem__(self, index):
        time.sleep(0.1 if os.environ["SHOAL_WORKER"].endswith("1") else 0)
        return torch.ones(1)
run, model = shoal.join(), torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
run.track(model=model, optimizer=optimizer)
print({MARKUP!r})
(run.output_dir / "samples").mkdir(exist_ok=True)
(run.output_dir / "samples" / {MARKUP!r}).write_text("x" * 2048)
for step in run.steps(Ones(), batch_size=1, global_batch_size=2):
    for batch in step:
        step.backward(model(batch).square().mean())
        time.sleep(0.02)
    optimizer.step()
    run.log(loss=step.loss, **{{{MARKUP!r}: 7}})
"""


@pytest.fixture
def link(lab):
    with served([sys.executable, "-m", "shoal"]) as link:
        yield link


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with new_page(browser) as page:
        yield page


def plot(page, title):
    return page.locator(f"[data-plot='{title}']")


def overlapping(elements):
    boxes = [element.bounding_box() for element in elements.all()]
    sides = ("x", "width"), ("y", "height")
    return [
        (a, b)
        for index, a in enumerate(boxes)
        for b in boxes[:index]
        if all(a[at] < b[at] + b[size] and b[at] < a[at] + a[size] for at, size in sides)
    ]


def recorded(lab, entries, metrics=()):
    """An ended job with that history, and those metrics."""
    trial = lab.start(["true"])
    trial.wait()
    (trial.job.folder.path / history.HISTORY_FILE).unlink()
    recorder = history.Recorder(trial.job.folder.path)
    for entry in entries:
        recorder.add(entry)
    lines = "".join(f"{json.dumps(line | {'step': step})}\n" for step, line in enumerate(metrics))
    (trial.job.folder.output / "metrics.jsonl").write_text(lines)
    return trial


def test_a_job_is_watched_and_steered(lab, link, page):
    trial = lab.start(lab.script(ENDLESS), max_workers=2)
    page.goto(link)
    page.get_by_role("link", name=trial.name).click()
    assert "token" not in page.url
    expect(page.locator("h1 .badge")).to_have_text("RUNNING")

    workers = page.get_by_label("Workers")
    workers.fill("3")
    trial.job.scale(2, relative=False, timeout=0)
    expect(page.locator(".facts")).to_contain_text("Replicas2")
    expect(workers).to_have_value("3")  # It is being edited.
    press(page, "Scale")
    expect(page.get_by_role("alert")).to_contain_text("above --max-workers 2")
    expect(workers).to_have_value("2")
    expect(page.locator(".change.join").last).to_have_attribute("title", re.compile("1 joined"))
    expect(page.locator(".bar.current")).to_contain_text("2")
    expect(page.locator(".finding").first).to_contain_text(re.compile("^worker-1 .* in loading"))
    expect(page.locator(".stack")).to_have_count(2)
    os.kill(trial.status().instances[2].pid, signal.SIGKILL)
    expect(page.locator(".change.failure")).to_have_attribute("title", re.compile("lost.*pause of"))
    for title in ("Loss", "Samples/s", "Replicas"):
        expect(plot(page, title).locator(".curve")).to_have_attribute("d", re.compile("M.*L"))
    workers.focus()
    trial.job.scale(1, relative=False, timeout=0)
    expect(workers).to_have_value("1")
    workers.fill("2")
    press(page, "Scale")
    trial.wait_for(lambda: trial.status().workers == 2)
    families = text_string_to_metric_families(request(link, "/metrics")[1])
    values = {(s.name, s.labels.get("status")): s.value for f in families for s in f.samples}
    assert values["shoal_job_step", None] > 0 and 0 < values["shoal_job_goodput_ratio", None] < 1
    assert values["shoal_job_status", "FAILED"] == 0

    page.set_viewport_size({"width": 360, "height": 700})
    for tab, shown in (("Overview", "Events"), ("Metrics", f"{MARKUP}7"), ("Log", MARKUP)):
        open_tab(page, tab)
        expect(page.locator("main")).to_contain_text(shown)
        page.wait_for_function("() => document.documentElement.scrollWidth <= 360")
    open_tab(page, "Files")
    press(page, "Suspend")
    step = trial.wait(State.SUSPENDED).step
    expect(page.get_by_label("Checkpoints").locator("td").first).to_have_text(f"{step:,}")
    page.get_by_role("link", name="samples/").click()
    expect(page.get_by_label("Output")).to_contain_text(f"{MARKUP}2 KiB")
    with page.expect_download() as download:
        press(page, "Download")
    assert "model.safetensors" in zipfile.ZipFile(download.value.path()).namelist()
    assert request(link, urlsplit(download.value.url).path)[0] == 404
    press(page, "Resume")
    open_tab(page, "Overview")
    expect(page.get_by_label("Events")).to_contain_text("resuming from the checkpoint")
    assert page.title() == f"{trial.name} · Shoal" and page.locator("main img").count() == 0
    press(page, "Delete")
    press(page, "Delete the job")
    expect(page.locator("main")).to_contain_text("None yet")


def test_a_tab_never_takes_a_new_job_for_the_one_that_it_shows(lab, link, page):
    trial = lab.start(["true"])
    trial.wait()
    page.goto(f"{link}&job={trial.name}")
    press(page, "Delete")
    page.route("**/status?*", lambda route: route.abort())  # It hears no news before the click.
    bookmark = page.context.new_page()
    bookmark.goto(page.url)
    expect(bookmark.locator("h1 .badge")).to_have_text("SUCCEEDED")

    spec = trial.job.folder.read_record().spec
    trial.job.delete()
    expect(bookmark.locator("main")).to_contain_text("This job was deleted.")
    assert bookmark.get_by_role("button").count() == 0
    successor = submission.submit_here(spec)
    press(page, "Delete the job")
    expect(page.get_by_role("alert")).to_contain_text("was deleted, and a new job has its name")
    assert successor.wait().status is State.SUCCEEDED
    press(bookmark, "Open the new job")
    expect(bookmark.locator("h1 .badge")).to_have_text("SUCCEEDED")


def test_a_bad_loss_and_the_failure_of_every_replica_are_marked(lab, link, page):
    trial = lab.start(python("goes_wrong.py"), workers=2, max_restarts=0)
    events = trial.wait(State.FAILED).events
    told = [event.message for event in events if event.change == "non-finite"]
    assert told == ["the loss was NaN or infinite at step 3"]
    assert "the loss was first NaN or infinite at step 3" in shoal("get", trial.name).stdout
    page.goto(link)
    expect(page.locator(".warning")).to_have_text("NaN at step 3")
    page.get_by_role("link", name=trial.name).click()
    expect(page.locator(".notice").first).to_contain_text("first NaN or infinite at step 3")
    expect(page.locator(".notice pre")).to_contain_text("out of luck")
    expect(page.locator(".change.non-finite")).to_have_attribute("title", re.compile("at step 3"))
    expect(page.locator(".change.failure").first).to_be_visible()
    open_tab(page, "Metrics")
    expect(plot(page, "loss").locator("text.non-finite")).to_have_text("NaN")

    (trial.job.folder.output / "mended").touch()
    shoal("resume", trial.name, "--from=sound", "--workers=1")
    assert trial.wait().non_finite_step is None
    expect(page.locator(".notice")).to_have_count(0)
    expect(page.locator("text.non-finite")).to_have_count(0)


def test_an_eviction_is_shown_in_the_list_and_on_the_jobs_page(lab, link, page):
    trial = lab.start(python("faulty.py", "--workers", 1, "--since", 2), workers=3)
    trial.wait()
    page.goto(link)
    expect(page.locator(".warning")).to_have_text("evicted a worker")
    page.get_by_role("link", name=trial.name).click()
    expect(page.locator(".notice.bad")).to_have_text(re.compile("worker-1: .* computes wrongly"))


@pytest.mark.long
def test_a_sharded_job_is_shown_by_its_groups(lab, link, page):
    acts = [gate("first", step=3), gate("second", step=6)]
    trial = lab.start(python("sharded.py", 8), procs=4, shards=2, acts=acts)
    trial.wait_for(lambda: trial.status().step == 3, "the first gate")
    trial.open_gate("first")
    page.goto(f"{link}&job={trial.name}")
    expect(page.locator(".facts")).to_contain_text("Replicas2 \xd7 2 shards")
    groups = page.get_by_label("Where a step's time goes").locator("td:first-child")
    expect(groups).to_have_text(["worker-0/0processes 0\u20131", "worker-0/1processes 2\u20133"])


def test_marks_and_axes_can_be_read(lab, link, page):
    now = time.time()
    samples = [history.Sample(now + t, t, 2.3 + t * 1e-6, 100.0, 2) for t in range(500)]
    events = [
        Event(now + at + delay, "a change", pause, change)
        for at in (0, 200, 201, 498)
        for delay, pause, change in ((0, 0.035, "failure"), (0.1, 0.006, "join"))
    ]
    metrics = [{"huge": 1e30 if step == 250 else 2.0} for step in range(5000)]
    trial = recorded(lab, [*samples, *events], metrics)
    page.goto(f"{link}&job={trial.name}")
    expect(page.locator(".change.failure")).to_have_text(["✕35 ms", "✕2\xd7 70 ms", "✕35 ms"])
    expect(page.locator(".change.join")).to_have_text(["▲6 ms", "▲2\xd7 12 ms", "▲6 ms"])
    labels = plot(page, "Loss").locator(".up text")
    expect(labels).to_have_text([f"2.300{digit}" for digit in range(6)])
    assert overlapping(page.locator(".change, .timeline text")) == []

    open_tab(page, "Metrics")
    labels = plot(page, "huge").locator(".up text")
    expect(labels).to_have_text(["1", "1e5", "1e10", "1e15", "1e20", "1e25", "1e30"])
    press(page, "Log scale for huge")
    expect(labels.last).to_have_text("1.0e30")  # One step of thousands is not lost.
    assert overlapping(labels) == []


def test_jobs_are_compared_by_step_and_by_time(lab, link, page):
    now = time.time()
    for seconds_per_step, extra in ((1, {}), (2, {"rate": 0.1})):
        samples = [history.Sample(now + s * seconds_per_step, s, 1.0, 9.0, 1) for s in range(101)]
        recorded(lab, samples, [{"loss": 1 / (1 + step)} | extra for step in range(101)])
    page.goto(link)
    for name in ("job-0", "job-1"):
        page.get_by_label(f"Compare {name}").check()
    press(page, "Compare")
    expect(page.locator("figcaption b")).to_have_text(["loss", "samples/s", "rate"])
    curves = plot(page, "loss").locator(".curve")

    def ratio():
        return curves.evaluate_all("([a, b]) => b.getBBox().width / a.getBBox().width")

    expect(curves.last).to_have_attribute("d", re.compile("M.*L"))
    assert ratio() == pytest.approx(1)
    plot(page, "loss").hover()
    expect(page.locator(".readout")).to_contain_text(re.compile(r"Step \d+job-0 0.0\d+job-1 0.0"))
    press(page, "Time")
    assert ratio() == pytest.approx(2, 0.01)


def test_the_log_is_followed_and_searched_as_it_is_shown(lab, link, page):
    coloured = "a \x1b[1;31mred\x1b[0m Needle\x1b[K"
    lines = [*map(str, range(300)), coloured, *map(str, range(300, 600)), "x" * 4996 + "tail"]
    (source := lab.folder / "source").write_text("".join(f"{line}\n" for line in lines))
    trial = lab.start(["tail", "-n", "+1", "-f", str(source)])

    def say(text):
        with source.open("a") as file:
            print(text, file=file)
        wait_until(lambda: text in trial.log())

    say("ready")
    page.goto(f"{link}&job={trial.name}&tab=log")
    shown, note = page.locator(".log .text"), page.get_by_role("status")
    say("live")
    expect(page.locator(".log")).to_contain_text("live")
    press(page, "Earlier")
    expect(note).to_contain_text("Paused")
    say("meanwhile")
    press(page, "Follow")
    expect(page.locator(".log")).to_contain_text("meanwhile")

    search = page.get_by_label("Search the log")
    search.fill("[worker-0] a red needle")
    expect(shown).to_have_text(["[worker-0] a red Needle"])
    assert "".join(page.locator("mark").all_text_contents()) == "[worker-0] a red Needle"
    expect(page.locator(".text > span", has_text="red")).to_have_css("color", "rgb(193, 42, 50)")
    say("a red needle again")
    expect(shown).to_have_count(2)
    page.get_by_role("button", name="Context").first.click()
    expect(page.locator(".chosen")).to_be_in_viewport()
    expect(page.locator(".chosen + div")).to_have_text("[worker-0] 300")
    press(page, "Later")
    expect(shown.last).to_have_text("[worker-0] 599")
    search.fill("worker-0 out")
    expect(note).to_contain_text("0 matching lines")
    search.fill("xtail")
    press(page, "… 3,000 more characters")
    expect(page.locator("mark")).to_have_text("xtail")

    page.route("**/logs?*text=slow*", lambda route: None)  # It is never answered.
    search.fill("slow")
    expect(note).to_have_text("Searching…")
    search.fill("")
    expect(note).to_have_text("Following")


def test_only_its_own_page_with_the_token_gets_in(lab, link, page):
    trial = lab.start(["true"])
    trial.wait()
    delete, address = f"/api/jobs/{trial.name}/delete", link.partition("#")[0]
    page.goto(address)
    expect(page.get_by_role("alert")).to_contain_text("open the link")
    page.goto(link)
    expect(page.locator("main")).to_contain_text(trial.name)
    with served([sys.executable, "-m", "shoal"]) as other:  # Another port is another origin.
        page.goto(other.partition("#")[0] + "absent")
        page.set_content(f"<form method=post action={address}{delete[1:]}><button>")
        with page.expect_response(re.compile("delete")) as answer:
            page.evaluate("() => { const w = document.querySelector('form'); w.submit(); }")
        assert answer.value.status == 403
    for path, method in ((delete, "POST"), ("/metrics", "GET"), ("/api/jobs", "GET")):
        assert request(link, path, method, Authorization="Bearer guess")[0] == 401
        assert request(link, path, method, Host="rebound.test")[0] == 403
    for path in (delete, "/../server.py", "/api/jobs/absent/status"):
        assert request(link, path)[0] == 404
    for bad in ("files?path=../..", "files?path=/", "logs?after=x", "metrics?names=loss"):
        assert request(link, f"/api/jobs/{trial.name}/{bad}")[0] == 400
    assert trial.job.folder.exists()
    assert (lab.folder / "home/ui-token").stat().st_mode & 0o077 == 0


def test_a_million_steps_and_a_gigabyte_of_log_reach_the_page_in_small_parts(lab, link, page):
    trial = lab.start(["echo", "the first Needle"])
    trial.wait()
    folder = trial.job.folder
    recorder, now = history.Recorder(folder.path), trial.status().ended_at
    for step in range(1_000_000):
        recorder.add(history.Sample(now + step, step, 1 / (step + 1), 100.0, 2 + step // 200 % 2))
        if step % 200 == 0:
            recorder.add(Event(now + step, "worker-2 joined", 0.01, "join"))
    filler = lab.folder / "filler"
    filler.write_bytes(b"worker-0 out a line of forty bytes here\n" * (log.FILE_SIZE // 40 + 1))
    for number in range(1, 9):
        (folder.log / str(number)).hardlink_to(filler)
    sizes = []
    page.on("response", lambda response: sizes.append(int(response.headers["content-length"])))
    page.goto(f"{link}&job={trial.name}")
    expect(page.locator(".change").first).to_be_attached()
    open_tab(page, "Log")
    expect(page.locator(".log div")).to_have_count(200)
    page.get_by_role("button", name="Earlier").click()
    expect(page.locator(".log div")).to_have_count(400)
    page.get_by_label("Search the log").fill("needle")
    expect(page.locator(".log .text")).to_have_text("[worker-0] the first Needle")
    assert max(sizes) < 400_000
    assert trial.job.history().samples[-1].step > 990_000


def test_a_job_that_failed_on_kubernetes_is_shown_and_deleted(space, tmp_path):
    program = "sh", "-c", "echo no luck; exit 3"
    options = "--name=job", f"--image={SHOAL_IMAGE}", "--max-restarts=0"
    space.shoal("run", *options, "--", *program, status=3)
    enter = space.cluster.command
    with served(enter(sys.executable, "-m", "shoal"), env=space.env) as link:
        see_a_failure_and_delete_it(link, enter(), tmp_path)
    assert "job" not in space.shoal("list").stdout
