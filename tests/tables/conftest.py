import pytest

from retroprop.tables.reading.files import read_table


@pytest.fixture
def read(tmp_path):
    def read_content(content, **options):
        path = tmp_path / "table.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(path, **options)[0].fillna("").to_dict("list")

    return read_content
