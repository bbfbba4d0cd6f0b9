"""TensorBoard itself, on loopback, in a real browser."""

import re
import shutil
import subprocess
import sys

import pytest

import retroprop as rp

QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture
def dashboard(tmp_path):
    rp.compare(rp.MLP([2, 4, 4, 1], seed=0), *rp.datasets.xor(), lr=0.75, epochs=50, log_dir=tmp_path)
    rp.sweep([2, 2, 1], *rp.datasets.xor(), seeds=range(20), lr=[0.125, 2.5], epochs=50, log_dir=tmp_path)
    command = [sys.executable, "-m", "tensorboard.main", "--logdir", tmp_path, "--host", "127.0.0.1", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield next(found[0] for line in server.stderr if (found := re.search(r"http://127\.0\.0\.1:\d+", line)))
        finally:
            server.terminate()


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the path")
def test_the_hparams_tab_shows_runs_settings_and_members(dashboard):
    from playwright.sync_api import expect, sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET).new_page()
        page.goto(f"{dashboard}/#hparams")
        rows = page.locator("tf-hparams-table-view vaadin-grid-cell-content")
        expect(rows.filter(has_text="sweep/best-1")).to_have_count(1, timeout=60_000)
        shown = " ".join(" ".join(rows.all_inner_texts()).split())
    for name in ("delta", "autograd"):
        assert f"{name} 2-4-4-1 0.75000 {name}" in shown
    for number, lr in enumerate(("0.12500", "2.5000")):
        assert f"sweep/setting-{number} 2-2-1 {lr}" in shown
