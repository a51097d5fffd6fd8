import pytest

from hfgpt2.errors import UserError
from hfgpt2.storage import manifest


@pytest.fixture
def sealed(tmp_path):
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner" / "a").write_bytes(b"12345")
    manifest.seal(tmp_path)
    return tmp_path


def test_a_sealed_folder_is_whole_even_with_files_added(sealed):
    (sealed / "notes").touch()
    assert manifest.damage(sealed) is None


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("inner/a", None, "inner/a is missing"),
        ("inner/a", b"123", "3 bytes instead of 5"),
        ("inner/a", b"12346", "has changed"),
        (manifest.NAME, None, "never finished"),
        (manifest.NAME, b'{"version": 1, "fi', "cannot be read"),
        (manifest.NAME, b"[]", "cannot be read"),
    ],
)
def test_damage_is_named(sealed, name, content, message):
    (sealed / name).unlink()
    if content:
        (sealed / name).write_bytes(content)
    assert message in manifest.damage(sealed)


def test_a_newer_version_is_not_damage(sealed):
    (sealed / manifest.NAME).write_text('{"version": 2}')
    with pytest.raises(UserError, match="Upgrade"):
        manifest.damage(sealed)
