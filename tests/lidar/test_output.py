"""Writing result files."""

from pathlib import Path

import pytest

from dpengine.lidar.output import open_output


def test_an_error_in_reading_names_its_own_file_and_leaves_the_earlier_output():
    Path("out.zip").write_text("earlier")
    with pytest.raises(FileNotFoundError, match=r"scan\.bin"), open_output(Path("out.zip")) as file:
        file.write(Path("scan.bin").read_bytes())
    assert [path.read_text() for path in Path().iterdir()] == ["earlier"]


def test_two_processes_can_write_one_path_at_once(monkeypatch):
    with open_output(Path("out")) as first:
        first.write(b"first")
        monkeypatch.setattr("os.getpid", lambda: 0)
        with open_output(Path("out")) as second:
            second.write(b"second")
    assert [path.read_text() for path in Path().iterdir()] == ["first"]
