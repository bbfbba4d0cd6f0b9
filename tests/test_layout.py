import re
from pathlib import Path

import retroprop as rp

ORDER = ["files", "checksummed", "display", "formulas", "compiler", "layers", "networks", "backprop", "training"]
ORDER += ["reports", "api", "tables", "storage", "book", "exercise", "cli", "__main__"]


def test_imports_point_one_way():
    package, backward = Path(rp.__file__).parent, []
    for file in set(package.rglob("*.py")) - {package / "__init__.py"}:
        own = ORDER.index(file.relative_to(package).parts[0].removesuffix(".py"))
        imported = re.findall(r"^\s*(?:from|import) retroprop(?:\.| import )(\w+)", file.read_text(), re.MULTILINE)
        backward += [(file.name, name) for name in imported if ORDER.index(name) > own]
    assert backward == []
