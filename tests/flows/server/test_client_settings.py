import os
from pathlib import Path

import pytest

import vidground
from vidground.flows.server.client_settings import DOTENV_PATH, publish_client_settings

USER_CONTENT = b"# caf\xe9\r\nPREFECT_API_URL=https://team.example/api\nOTHER='a\nb'\n"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("is_symlink", [False, True])
def test_user_lines_are_preserved_and_the_file_is_private(is_symlink):
    if is_symlink:
        DOTENV_PATH.symlink_to("target")
    DOTENV_PATH.write_bytes(USER_CONTENT.removesuffix(b"\n"))
    DOTENV_PATH.chmod(0o644)
    with DOTENV_PATH.open("rb") as earlier_reader, publish_client_settings({"KEY": "secret"}):
        assert DOTENV_PATH.read_bytes().startswith(USER_CONTENT + b"KEY=secret #")
        assert DOTENV_PATH.stat().st_mode & 0o777 == 0o600
        assert b"secret" not in earlier_reader.read()
        with DOTENV_PATH.open("ab") as file:
            file.write(b"ADDED=1\n")
    assert DOTENV_PATH.read_bytes() == USER_CONTENT + b"ADDED=1\n"
    assert DOTENV_PATH.is_symlink() == is_symlink


def test_settings_of_a_killed_server_are_replaced():
    with publish_client_settings({"KEY": "stale"}):
        stale_content = DOTENV_PATH.read_bytes()
    DOTENV_PATH.write_bytes(stale_content)
    with publish_client_settings({"KEY": "new"}):
        assert "stale" not in DOTENV_PATH.read_text()
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize("create", [os.mkdir, os.mkfifo])
def test_special_file_is_rejected(create):
    create(DOTENV_PATH)
    with pytest.raises(vidground.InputError, match="not a regular"), publish_client_settings({}):
        pass
