"""The install hint, for each origin that pip records in direct_url.json."""

import json
import shlex

import pytest

from harness._utils.imports import format_install_command


@pytest.fixture
def write_origin(tmp_path, monkeypatch):
    """Shadows the installed distribution's metadata."""
    metadata_directory = tmp_path / "rerank_harness-0.1.0.dist-info"
    metadata_directory.mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    return lambda **origin: (metadata_directory / "direct_url.json").write_text(json.dumps(origin))


@pytest.mark.parametrize(
    ("url", "expected_url"),
    [
        ("https://example.com/team/repo.git", "https://example.com/team/repo.git"),
        ("https://user:s@cret@example.com:8443/repo", "https://example.com:8443/repo"),
        ("https://secret@example.com/repo?token=secret", "https://example.com/repo"),
        ("https://git@secret@example.com/repo", "https://example.com/repo"),
        ("ssh://git@example.com/repo", "ssh://git@example.com/repo"),
        ("file:///srv/repo", "file:///srv/repo"),
    ],
)
def test_git_origin_names_the_commit_without_credentials(write_origin, url, expected_url):
    write_origin(url=url, vcs_info={"vcs": "git", "commit_id": "abc123"})
    expected = ["pip", "install", f"rerank-harness[ann] @ git+{expected_url}@abc123"]
    assert shlex.split(format_install_command("ann")) == expected


@pytest.mark.parametrize(
    ("origin", "expected_options"),
    [
        ({"dir_info": {}}, []),
        ({"dir_info": {"editable": True}}, ["--editable"]),
        ({"archive_info": {}}, []),
    ],
)
def test_local_origin_names_the_quoted_path(write_origin, tmp_path, origin, expected_options):
    path = tmp_path / "Zoë's $copy"
    path.touch()
    write_origin(url=path.as_uri(), **origin)
    expected = ["pip", "install", *expected_options, f"{path}[ann]"]
    assert shlex.split(format_install_command("ann")) == expected


@pytest.mark.parametrize("url", [None, "file:///deleted.whl", "https://example.com/secret/a.whl"])
def test_other_origins_fall_back_to_a_clone(write_origin, url):
    if url:
        write_origin(url=url, archive_info={})
    assert format_install_command("ann") == 'pip install ".[ann]" in a clone of the repository'
