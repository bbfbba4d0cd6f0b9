import re
from pathlib import Path

import pytest
from matplotlib.image import imread

from tests.support import python

ROOT = Path(__file__).parents[2]


@pytest.mark.examples
def test_the_readmes_picture_is_what_its_code_draws(tmp_path):
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    code, picture = re.search(r"```python\n(.*?)```\s+!\[.*?\]\((.*?)\)", readme, re.DOTALL).groups()
    python(code, cwd=tmp_path)
    drawn, shown = imread(tmp_path / Path(picture).name), imread(ROOT / picture)
    assert drawn.shape == shown.shape
    assert (abs(drawn - shown).max(-1) > 0.25).mean() < 0.001  # another machine may round an edge differently
