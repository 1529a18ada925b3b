"""`shoal ui`, and a real Chromium to look at it."""

import contextlib
import http.client
import shlex
import shutil
import subprocess
from urllib.parse import urlsplit

from playwright.sync_api import expect, sync_playwright

from shoal.common.job.status import State
from tests.harness import PATIENCE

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


@contextlib.contextmanager
def chromium(executable=None):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable or shutil.which("chromium"))
        with contextlib.closing(browser):
            yield browser


@contextlib.contextmanager
def new_page(browser):
    """No tab of it may raise, break the page's policy, or ask anything of another host."""
    faults = []
    with contextlib.closing(browser.new_context()) as context:
        context.set_default_timeout(PATIENCE * 1000)
        context.on("weberror", lambda error: faults.append(error.error))
        context.on("console", lambda said: "Policy" in said.text and faults.append(said.text))
        context.on("request", lambda r: urlsplit(r.url).hostname == "127.0.0.1" or faults.append(r))
        yield context.new_page()
    assert not faults, faults


def request(link, path, method="GET", **headers):
    url = urlsplit(link)
    connection = http.client.HTTPConnection(url.netloc)
    connection.request(
        method, path, headers={"Authorization": f"Bearer {url.fragment[6:]}"} | headers
    )
    response = connection.getresponse()
    return response.status, response.read().decode()


def open_tab(page, name):
    page.locator(".tabs").get_by_role("link", name=name).click()


def press(page, label):
    page.get_by_role("button", name=label, exact=True).click()


def see_a_failure_and_delete_it(link, enter, folder):
    """Of the one job, whose program printed "no luck" and exited with status 3. The words of
    `enter` run a command on the server's network."""
    launcher = folder / "chromium"
    launcher.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, enter))} chromium "$@"\n')
    launcher.chmod(0o755)
    with chromium(launcher) as browser, new_page(browser) as page:
        page.goto(link)
        page.get_by_role("link", name="job", exact=True).click()
        expect(page.locator("h1 .badge")).to_have_text("FAILED")
        expect(page.locator(".notice.bad")).to_contain_text("status 3")
        expect(page.get_by_label("Events").locator(".failure").first).to_be_visible()
        open_tab(page, "Log")
        page.get_by_label("Search the log").fill("[worker-0] NO LUCK")
        expect(page.locator("mark").last).to_have_text("no luck")
        press(page, "Delete")
        press(page, "Delete the job")
        expect(page.locator("main")).to_contain_text("None yet")


def fail_a_job_and_see_it(site, *options):
    program = "sh", "-c", "echo no luck; exit 3"
    site.submit(*options, "--max-restarts=0", "--", *program).wait(State.FAILED)
    server = site.start(site.bed.ctl, "shoal", "ui", "--port=0")
    server.wait_for("\n")
    enter = "ip", "netns", "exec", site.bed.ctl.namespace
    see_a_failure_and_delete_it(server.output().strip(), enter, site.folder)
    assert not list(site.env["SHOAL_HOME"].glob("jobs/*"))
