"""TensorBoard itself, on loopback, in a real browser."""

import re
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

import retroprop as rp

QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the path")]


@contextmanager
def tensorboard(folder):
    command = [sys.executable, "-m", "tensorboard.main", "--logdir", folder, "--host", "127.0.0.1", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield next(found[0] for line in server.stderr if (found := re.search(r"http://127\.0\.0\.1:\d+", line)))
        finally:
            server.terminate()


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET).new_page()


def test_the_hparams_tab_shows_runs_settings_and_members(page, tmp_path):
    rp.compare(rp.MLP([2, 4, 4, 1], seed=0), *rp.datasets.xor(), lr=0.75, epochs=50, log_dir=tmp_path)
    rp.sweep([2, 2, 1], *rp.datasets.xor(), seeds=range(20), lr=[0.125, 2.5], epochs=50, log_dir=tmp_path)
    with tensorboard(tmp_path) as address:
        page.goto(f"{address}/#hparams")
        rows = page.locator("tf-hparams-table-view vaadin-grid-cell-content")
        expect(rows.filter(has_text="sweep/best-1")).to_have_count(1, timeout=60_000)
        shown = " ".join(" ".join(rows.all_inner_texts()).split())
    for name in ("delta", "autograd"):
        assert f"{name} 2-4-4-1 0.75000 {name}" in shown
    for number, lr in enumerate(("0.12500", "2.5000")):
        assert f"sweep/setting-{number} lr {float(lr)} 2-2-1 {lr}" in shown


def test_after_the_book_the_first_screen_has_both_ways_losses_and_the_next_group_a_slider(page, tmp_path):
    list(rp.book.run_all(["steps", "xor"], epochs=3000, seeds=0, log_dir=tmp_path))
    with tensorboard(tmp_path) as address:
        page.goto(address)
        first = page.locator("card-view").first
        for words in ("Running loss", "xor/delta", "xor/autograd"):
            expect(first).to_contain_text(words, timeout=60_000)
        expect(first).to_be_in_viewport(ratio=0.9)
        page.locator("card-view").nth(1).scroll_into_view_if_needed()
        film = page.locator("image-card").first
        expect(film).to_contain_text("Step 3,000", timeout=60_000)
        last_picture = film.locator("img").get_attribute("src")
        film.locator("input[type=range]").first.press("Home")
        expect(film).to_contain_text("Step 0")
        expect(film.locator("img")).not_to_have_attribute("src", last_picture)
