"""`shoal ui` in a real Chromium."""

import contextlib
import http.client
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import zipfile
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright
from prometheus_client.parser import text_string_to_metric_families

from shoal.common.job import history, log
from shoal.common.job.status import Event, State
from tests.clusters.kubernetes import SHOAL_IMAGE
from tests.harness import PATIENCE

MARKUP = "<img src=x onerror=\"document.title='run'\">"
ENDLESS = f"""
import time, torch, shoal
run, model = shoal.join(), torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
run.track(model=model, optimizer=optimizer)
print({MARKUP!r})
for step in run.steps(torch.ones(8, 1), batch_size=1, global_batch_size=2):
    for batch in step:
        step.backward(model(batch).square().mean())
        time.sleep(0.02)
    optimizer.step()
"""
expect.set_options(timeout=PATIENCE * 1000)


@contextlib.contextmanager
def served(command, **options):
    with subprocess.Popen(
        [*command, "ui", "--port=0"], stdout=subprocess.PIPE, text=True, **options
    ) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.terminate()


@pytest.fixture
def link(lab):
    with served([sys.executable, "-m", "shoal"]) as link:
        yield link


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, errors = browser.new_page(), []
        page.set_default_timeout(PATIENCE * 1000)
        page.on("pageerror", errors.append)
        yield page
        browser.close()
    assert errors == []


def request(link, path, method="GET", **headers):
    url = urlsplit(link)
    connection = http.client.HTTPConnection(url.netloc)
    connection.request(
        method, path, headers={"Authorization": f"Bearer {url.fragment[6:]}"} | headers
    )
    response = connection.getresponse()
    return response.status, response.read().decode()


def test_a_job_is_watched_and_steered(lab, link, page):
    trial = lab.start(lab.script(ENDLESS), max_workers=2)
    page.goto(link)
    page.get_by_role("link", name=trial.name).click()
    assert "token" not in page.url
    expect(page.locator("h1 .badge")).to_have_text("RUNNING")
    expect(page.locator(".log")).to_contain_text(MARKUP)

    def press(label, workers=None):
        if workers:
            page.get_by_label("Workers").fill(str(workers))
        page.get_by_role("button", name=label).click()

    press("Scale", 3)
    expect(page.get_by_role("alert")).to_contain_text("above --max-workers 2")
    press("Scale", 2)
    expect(page.locator(".change.join title").last).to_contain_text("worker-1 joined")
    expect(page.locator(".bar.current")).to_contain_text("2")
    os.kill(trial.status().instances[2].pid, signal.SIGKILL)
    expect(page.locator(".change.failure title")).to_contain_text(re.compile("was lost.*pause of"))
    for plot in ("Loss", "Samples/s", "Replicas"):
        expect(page.locator(f"[data-plot='{plot}']")).to_have_attribute("d", re.compile("M.*[LH]"))
    families = text_string_to_metric_families(request(link, "/metrics")[1])
    values = {(s.name, s.labels.get("status")): s.value for f in families for s in f.samples}
    assert values["shoal_job_step", None] > 0 and 0 < values["shoal_job_goodput_ratio", None] < 1
    assert (values["shoal_job_status", "RUNNING"], values["shoal_job_status", "FAILED"]) == (1, 0)

    page.set_viewport_size({"width": 360, "height": 700})
    page.wait_for_function("() => document.documentElement.scrollWidth <= 360")
    press("Suspend")
    trial.wait(State.SUSPENDED)
    with page.expect_download() as download:
        press("Download")
    assert "model.safetensors" in zipfile.ZipFile(download.value.path()).namelist()
    assert request(link, urlsplit(download.value.url).path)[0] == 404
    press("Resume")
    expect(page.get_by_label("Events")).to_contain_text("resuming from the checkpoint")
    assert page.title() == f"{trial.name} · Shoal" and page.locator("img").count() == 0
    page.on("dialog", lambda dialog: dialog.accept())
    press("Delete")
    expect(page.locator("main")).to_contain_text("None yet")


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
    expect(page.locator(".log div")).to_have_count(200)
    page.get_by_role("button", name="Earlier").click()
    expect(page.locator(".log div")).to_have_count(400)
    page.get_by_label("Search the log").fill("needle")
    expect(page.locator(".log")).to_have_text("[worker-0] the first Needle")
    assert max(sizes) < 400_000
    assert trial.job.history().samples[-1].step > 990_000


def test_it_shows_jobs_on_kubernetes(space):
    space.shoal("run", "--name=job", f"--image={SHOAL_IMAGE}", "--", "echo", "hello")
    with served(space.cluster.command(sys.executable, "-m", "shoal"), env=space.env) as link:
        url = urlsplit(link)

        def get(path):
            code = (
                "import sys, http.client as h; c = h.HTTPConnection(sys.argv[1]); "
                "c.request('GET', sys.argv[2], headers={'Authorization': sys.argv[3]}); "
                "print(c.getresponse().read().decode())"
            )
            words = url.netloc, f"/api/{path}", f"Bearer {url.fragment[6:]}"
            return json.loads(space.run(sys.executable, "-c", code, *words).stdout)

        assert [(job["name"], job["namespace"]) for job in get("jobs")["jobs"]] == [
            ("job", space.name)
        ]
        found = get(f"jobs/job/logs?namespace={space.name}&text=HELLO")
        assert found["lines"] == [["worker-0", "out", "hello"]]
        assert (
            "succeeded" in get(f"jobs/job/history?namespace={space.name}")["events"][-1]["message"]
        )
