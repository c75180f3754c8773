"""report.html in headless Chromium, driven through its debugging pipe."""

import json
import os
import select
import shutil
import signal
import subprocess
import time
from contextlib import suppress

import pytest

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--remote-debugging-pipe",
    "--window-size=1300,1000",
    *(["--no-sandbox"] if os.geteuid() == 0 else []),
]
HOSTILE = '</script><!--"><img src=x onerror="window.hacked=1"><script>window.hacked=1</script>$x'

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="no chromium on PATH")]


class Browser:
    def __init__(self, process):
        self.process = process
        self.unread = b""
        self.events = []
        self.session = {}
        target = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Runtime", "Network", "Log"):
            self.call(f"{domain}.enable")

    def receive(self):
        deadline = time.monotonic() + 60
        while b"\0" not in self.unread:
            left = max(0, deadline - time.monotonic())
            assert select.select([self.process.stdout], [], [], left)[0], "Chromium is silent"
            chunk = self.process.stdout.read(1 << 16)
            assert chunk, "Chromium has ended"
            self.unread += chunk
        message, self.unread = self.unread.split(b"\0", 1)
        self.events.append(json.loads(message))
        return self.events[-1]

    def call(self, method, **params):
        request = {"id": 1, "method": method, "params": params, **self.session}
        self.process.stdin.write(json.dumps(request).encode() + b"\0")
        while "id" not in (reply := self.receive()):
            pass
        return reply["result"]

    def seen(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    def open(self, path):
        self.events.clear()
        self.call("Page.navigate", url=path.as_uri())
        deadline = time.monotonic() + 60
        while not self.value("location.protocol == 'file:' && document.readyState == 'complete'"):
            assert time.monotonic() < deadline, "the page did not load"
            time.sleep(0.05)

    def value(self, code):
        reply = self.call("Runtime.evaluate", expression=code, returnByValue=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def each(self, selector, code="e.textContent"):
        return self.value(f"[...document.querySelectorAll('{selector}')].map(e => {code})")

    def press_enter_on(self, selector):
        self.each(selector, "e.focus()")
        self.call("Input.dispatchKeyEvent", type="keyDown", key="Enter", text="\r")


@pytest.fixture
def browser(tmp_path):
    # Chromium reads commands from descriptor 3 and answers on 4.
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", CHROMIUM]
    command += [*FLAGS, f"--user-data-dir={tmp_path / 'profile'}", "about:blank"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(command, start_new_session=True, **pipes) as process:
        try:
            yield Browser(process)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def test_the_page_draws_sorts_and_keeps_text_as_text(write_run, reported, sweep, browser):
    history = [{"step": s, "train/loss": 1 / s, "val/acc": s / 10} for s in range(1, 10)]
    for lr, acc in [(0.5, 0.9), (1e-05, 0.8), (10, 0.7), (2, 0.6)]:
        for seed in (0, 1):
            write_run({"optimizer.lr": lr, "seed": seed}, acc=acc, history=history)
    write_run(
        {"optimizer.lr": HOSTILE, "seed": HOSTILE},
        name="<img src=x>",
        status="failed",
        error=HOSTILE,
        history=[{"step": 1, HOSTILE: 1}],
    )
    reported()
    browser.open(sweep / "report.html")

    lines = "figure:first-child .curve"
    assert [width > 300 for width in browser.each(lines, "e.getBBox().width")] == [True] * 8
    assert len(set(browser.each(lines, "getComputedStyle(e).stroke"))) == 4

    rates = "#groups td:nth-child(2)"
    assert browser.each(rates) == ["0.5", "1e-05", "10", "2", HOSTILE]
    browser.press_enter_on("#groups th:nth-child(2) button")
    assert browser.each(rates) == ["1e-05", "0.5", "2", "10", HOSTILE]
    browser.press_enter_on("#groups th:nth-child(4) button")
    assert browser.each(rates) == ["2", "10", "1e-05", "0.5", HOSTILE]
    browser.press_enter_on("#groups th:nth-child(4) button")
    assert browser.each(rates) == ["0.5", "1e-05", "10", "2", HOSTILE]

    browser.each("#groups tbody tr:nth-child(2)", "e.click()")
    assert browser.each(f"{lines}.lit", "e.dataset.group") == ["1", "1"]
    assert set(browser.each(lines, "getComputedStyle(e).opacity")) == {"0.12", "1"}

    choose = "(e.selectedIndex = 0, e.dispatchEvent(new Event('change', {bubbles: true})), e.value)"
    assert browser.each("figure:first-child select", choose) == [HOSTILE]
    [[x, y]] = browser.each(lines, "(r => [r.x, r.y])(e.getBoundingClientRect())")
    browser.call("Input.dispatchMouseEvent", type="mouseMoved", x=x, y=y)
    assert HOSTILE in browser.each(".tip")[0]
    assert browser.each(f"{lines}.lit", "e.dataset.group") == ["4"]

    assert HOSTILE in browser.each("#unfinished td")[2]
    assert browser.value("[window.hacked, document.images.length]") == [None, 0]
    requests = [event["request"]["url"] for event in browser.seen("Network.requestWillBeSent")]
    assert requests == [(sweep / "report.html").as_uri()]
    assert not browser.seen("Runtime.exceptionThrown") + browser.seen("Log.entryAdded")


def test_a_fork_starts_on_its_parents_curve_and_is_marked_where_it_leaves(
    write_run, write_fork, reported, sweep, browser
):
    history = [{"step": s, "val/acc": s / 10} for s in range(1, 10)]
    branch = history[:5] + [{"step": s, "val/acc": 0.1} for s in range(6, 10)]
    write_fork(write_run(name="trunk", history=history), 5, history=branch, acc=0.1)
    reported()
    browser.open(sweep / "report.html")
    on_lines = "(p => [...document.querySelectorAll('.curve')].map(c => c.isPointInStroke(p)))"
    centre = "new DOMPoint(e.cx.baseVal.value, e.cy.baseVal.value)"
    assert browser.each(".fork", f"{on_lines}({centre})") == [[True, True]]
    assert browser.each("#groups td:nth-child(2)") == ["–", "trunk at step 5"]
