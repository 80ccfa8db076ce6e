"""A real OpenAI-compatible server. Its model cannot rank, so only the protocol is tested."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest

import harness
from backends.loopback import find_free_port, wait_until
from helpers import write_data

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def server_url():
    port = find_free_port()
    command = [Path(sys.executable).with_name("transformers"), "serve", "--host", "127.0.0.1"]
    with Path("server.log").open("w") as log:
        process = subprocess.Popen([*command, "--port", str(port)], stdout=log, stderr=log)

    def is_listening():
        assert process.poll() is None, Path("server.log").read_text()
        with socket.socket() as client_socket:
            return client_socket.connect_ex(("127.0.0.1", port)) == 0

    try:
        wait_until(is_listening, 300)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        process.kill()
        process.wait()


@pytest.mark.slow
@pytest.mark.requires("transformers")
def test_transformers_serve(server_url):
    backend = f'base_url = "{server_url}"\nmodel = "{MODEL}"\nmax_tokens = 3\ntimeout_s = 600'
    system = 'kind = "llm"\nprompt = "plain"'
    dataset_toml = write_data(queries=2, depth=4)
    Path("e.toml").write_text(f"{dataset_toml}[backends.b]\n{backend}\n[systems.s]\n{system}")
    result = harness.run("e.toml")
    system_summary = result.summary["systems"]["s"]
    assert result.complete
    # Three tokens cannot hold four snippet ids.
    assert system_summary["outcomes"]["invalid"] == system_summary["calls"] == 2
    assert system_summary["estimated_calls"] == 0
    assert system_summary["tokens"]["input"] > 100
    assert 0 < system_summary["tokens"]["output"] <= 6
    assert MODEL in system_summary["models"][0]
    for record in result.records:
        assert record.entries["s"].final_order == record.entries["candidates"].final_order
    assert harness.run("e.toml", offline=True).summary["systems"]["s"] == system_summary
