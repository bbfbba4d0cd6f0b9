from pathlib import Path
from types import SimpleNamespace

import torch

from tests.devices import report
from tests.devices.make_believe import make_believe


def test_without_a_gpu_it_says_so(monkeypatch, capsys):
    monkeypatch.setattr(report, "found_device", lambda: None)
    assert report.main() == 1
    assert "finds no GPU" in (printed := capsys.readouterr().out) and f"torch {torch.__version__}" in printed


def test_a_failed_part_is_shown_and_stops_no_other(monkeypatch, capsys):
    facts = SimpleNamespace(name="Make-believe", major=9, minor=0, total_memory=2**33)
    parts = {"First": ("-c", "import pathlib; raise OSError(pathlib.Path.home())"), "Second": ("-c", "print(6 * 7)")}
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: facts)
    monkeypatch.setattr(report, "parts", lambda device: parts)
    with make_believe():
        assert report.main() == 1
    printed = capsys.readouterr().out
    for words in ("Make-believe, compute capability 9.0, 8 GiB", "First: failed", "OSError: ~", "42", "1 of 2 parts"):
        assert words in printed
    assert str(Path.home()) not in printed
