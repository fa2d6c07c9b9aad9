"""The page as Chromium lays it out. It runs no script, so a parent page measures it."""

import functools
import html
import json
import os
import re
import shutil
import subprocess
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from losscheck.render import to_html
from tests.render.samples import AWKWARD, full_report

PROBE = """<!DOCTYPE html><link rel="icon" href="data:,">
<iframe id="wide" src="plain.html" width="1200" height="800"></iframe>
<iframe id="phone" src="awkward.html" width="375" height="800"></iframe>
<script>
function measure(frame) {
  const page = frame.contentDocument;
  const all = (selector) => [...page.querySelectorAll(selector)];
  const boxes = (selector) => all(selector).map((node) => node.getBoundingClientRect().toJSON());
  const folded = page.body.innerText;
  all("summary").forEach((summary) => summary.click());
  return {
    title: page.title, folded, unfolded: page.body.innerText,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    tags: [...new Set(all("*").map((node) => node.localName))],
    marks: all("mark").map((node) => node.textContent),
    verdict: boxes("#verdict")[0], sides: boxes(".side"), charts: boxes("svg"),
  };
}
onload = () => {
  document.body.textContent = JSON.stringify({wide: measure(wide), phone: measure(phone)});
};
</script>"""
FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
]


def find_chromium():
    for name in ("chromium", "chromium-browser", "google-chrome"):
        if path := shutil.which(name):
            return path
    stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
    stop("needs Chromium on PATH")


def look_at(folder):
    """What the probe measured, and the paths that the browser asked for."""
    command = [find_chromium(), *FLAGS, f"--user-data-dir={folder / 'profile'}", "--dump-dom"]
    requested = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *args):
            requested.append(self.path)

    handler = functools.partial(Handler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            address = f"http://127.0.0.1:{server.server_port}/probe.html"
            dom = subprocess.run([*command, address], capture_output=True, timeout=120, check=True)
        finally:
            server.shutdown()
    body = re.search(r"<body>(.*)</body>", dom.stdout.decode(), re.DOTALL)[1]
    return json.loads(html.unescape(body)), set(requested)


def test_the_page_in_chromium(tmp_path):
    (tmp_path / "probe.html").write_text(PROBE)
    (tmp_path / "plain.html").write_text(to_html(full_report()), encoding="utf-8")
    awkward = full_report(AWKWARD + "W" * 200)
    (tmp_path / "awkward.html").write_text(to_html(awkward), encoding="utf-8")
    seen, requested = look_at(tmp_path)
    wide, phone = seen["wide"], seen["phone"]

    assert requested == {"/probe.html", "/plain.html", "/awkward.html"}
    assert wide["folded"].startswith("FAIL my.py:decode")
    assert wide["verdict"]["bottom"] < 100
    assert wide["marks"] == [" blue", " short"]
    left, right = wide["sides"]
    assert left["top"] == right["top"] and left["right"] < right["left"]
    assert len(wide["charts"]) == 3
    assert all(chart["width"] > 400 and chart["height"] > 200 for chart in wide["charts"])
    assert "observed\n0.312" not in wide["folded"]
    assert "observed\n0.312" in wide["unfolded"]

    assert wide["overflow"] == phone["overflow"] == 0
    assert phone["sides"][0]["bottom"] <= phone["sides"][1]["top"]
    assert set(phone["tags"]) == set(wide["tags"])
    assert phone["title"].startswith("FAIL: my.py:decode<script>")
    assert "<img src=x.png> [bold red]rich[/] [/oops] \\x1b[2J" in phone["folded"]
    assert "\u202e" not in phone["unfolded"]
