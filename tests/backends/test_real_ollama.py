"""A real Ollama. Its model is too small to rank, so only the protocol is tested."""

import math
import os
import socket
import subprocess

import httpx
import pytest

import harness
from backends.loopback import find_free_port, wait_until
from helpers import write_data
from servers import get_server_prefix

pytestmark = [pytest.mark.slow, pytest.mark.requires("huggingface_hub")]

SNIPPETS = {"a": "Opening hours", "b": "Reset your password", "c": "This week's lunch menu"}
# An import from safetensors does not convert the model's chat template.
CHAT_TEMPLATE = (
    "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}"
    "<|im_start|>assistant\n"
)


@pytest.fixture(scope="module")
def backend(tmp_path_factory):
    from huggingface_hub import snapshot_download

    executable, port = get_server_prefix() / "bin" / "ollama", find_free_port()
    directory = tmp_path_factory.mktemp("ollama")
    snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        allow_patterns=["config.json", "model.safetensors", "tokenizer*.json", "special*.json"],
        local_dir=directory / "model",
    )
    (directory / "Modelfile").write_text(f'FROM ./model\nTEMPLATE """{CHAT_TEMPLATE}"""\n')
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(directory),
        "OLLAMA_HOST": f"127.0.0.1:{port}",
        "OLLAMA_NO_CLOUD": "1",
    }
    options = {"env": environment, "cwd": directory}
    log_path = directory / "server.log"
    with log_path.open("w") as log:
        process = subprocess.Popen([executable, "serve"], stdout=log, stderr=log, **options)

    def is_listening():
        assert process.poll() is None, log_path.read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        wait_until(is_listening)
        subprocess.run([executable, "create", "smol"], check=True, capture_output=True, **options)
        base_url = f"http://127.0.0.1:{port}"
        yield {"api": "ollama", "model": "smol", "base_url": base_url, "timeout_s": 600}
    finally:
        process.terminate()  # not kill: it must stop its model runner
        process.wait()


def test_logprob_scores_match_the_server(backend, mock_llm):
    """The harness's requests, as `mock_llm` records them, are replayed on the server."""
    ranking = harness.rerank("password", SNIPPETS, backend, scoring="logprobs")
    assert not ranking.fell_back
    mock_llm.judge = lambda messages: harness.Reply(logprobs={"yes": 0})
    harness.rerank("password", SNIPPETS, mock_llm.backend("ollama"), scoring="logprobs")
    yes_probabilities = {}
    for call in mock_llm.calls:
        body = call.body | {"model": "smol"}
        url = f"{backend['base_url']}/api/chat"
        positions = httpx.post(url, json=body, timeout=600, trust_env=False).json()["logprobs"]
        assert [len(position["top_logprobs"]) for position in positions] == [20]
        masses = dict.fromkeys(("no", "yes"), 0)
        for entry in positions[0]["top_logprobs"]:
            if (token := entry["token"].strip().lower()) in masses:
                masses[token] += math.exp(entry["logprob"])
        document_id = next(key for key, text in SNIPPETS.items() if text in call.prompt)
        yes_probabilities[document_id] = masses["yes"] / sum(masses.values())
    assert ranking.order == sorted(SNIPPETS, key=yes_probabilities.get, reverse=True)


def test_experiment_with_logprobs_is_replayed_offline(backend):
    write_data(queries=2, depth=3)
    experiment = {
        "dataset": {"path": "."},
        "candidates": {"run": "first.trec", "depth": 3},
        "backends": {"ollama": backend},
        "systems": {"s": {"kind": "llm", "scoring": "logprobs"}},
    }
    result = harness.run(experiment)
    summary = result.summary["systems"]["s"]
    assert result.complete
    assert summary["outcomes"]["valid"] == summary["calls"] == summary["tokens"]["output"] == 6
    assert summary["estimated_calls"] == 0
    assert harness.run(experiment, offline=True).summary["systems"]["s"] == summary
