"""Which stored rows belong to a local model's current weights."""

import os
import time
from contextlib import closing
from pathlib import Path

import pytest

from harness._utils.filesystem import create_private_directory
from harness.backends.store import CallStore
from harness.inference.model_store import read_revision, register_revision

STORE_PATH = Path(".harness/calls.sqlite")


def write_file(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(content)


def register_model(name, organization=None, *, is_fresh=False):
    with closing(CallStore(STORE_PATH)) as store:
        if is_fresh:
            store.begin_fresh("experiment", 1)
        return register_revision(store, name, read_revision(name, organization))


def test_only_model_files_determine_the_revision():
    write_file("model/model.safetensors", "a")
    expected = read_revision("model").id
    for path in ("train.log", "checkpoint-5/model.safetensors", ".cache/metadata.json"):
        write_file(f"model/{path}", "b")
    write_file("model/model.safetensors", "a")
    assert read_revision("model").id == expected
    write_file("model/2_Dense/model.safetensors", "b")
    assert read_revision("model").id != expected


def test_released_keys_belong_to_weights_that_are_older_than_the_store():
    write_file("model/model.safetensors", "first")
    assert register_model("model")[1] == ""
    write_file("model/model.safetensors", "second")
    os.utime("model/model.safetensors", (0, 0))
    assert register_model("model", is_fresh=True)[1] != ""
    write_file("model/model.safetensors", "first")
    assert register_model("model")[1] == ""


def test_released_keys_are_not_used_for_weights_that_are_newer_than_the_store():
    create_private_directory(STORE_PATH.parent)
    os.utime(STORE_PATH.with_name(".gitignore"), (time.time() - 60,) * 2)
    write_file("model/model.safetensors", "a")
    assert register_model("model")[1] != ""


@pytest.mark.requires("huggingface_hub")
@pytest.mark.parametrize(("name", "organization"), [("owner/model", None), ("model", "owner")])
def test_hub_model_follows_the_cache(name, organization, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "hub")
    monkeypatch.delenv("SENTENCE_TRANSFORMERS_HOME", raising=False)
    assert register_model(name, organization) == (None, "")
    for commit, suffix in (("a1", ""), ("b2", "@b2")):
        write_file(f"hub/models--owner--model/snapshots/{commit}/config.json", "{}")
        write_file("hub/models--owner--model/refs/main", commit)
        assert register_model(name, organization) == (commit, suffix)
    Path("hub").rename("other-machine")
    assert register_model(name, organization) == ("b2", "@b2")
