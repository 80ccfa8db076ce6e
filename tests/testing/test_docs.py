"""Uses `harness.testing` from a separate project directory, through the pytest entry point."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[2] / "docs" / "testing.md"


def run_pytest(*options):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:langsmith_plugin", *options]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.mark.requires("anthropic", "openai")
def test_documented_examples_pass():
    examples = re.findall(r"^```python\n(.*?)^```", PAGE.read_text("utf-8"), re.M | re.S)
    for index, example in enumerate(examples):
        assert "def test_" in example
        Path(f"test_example_{index}.py").write_text(example, "utf-8")
    process = run_pytest()
    assert process.returncode == 0, process.stdout
    assert f"{''.join(examples).count('def test_')} passed" in process.stdout


def test_plugin_imports_lazily_and_reports_swallowed_errors():
    Path("test_project.py").write_text("""
import sys

def test_unused():
    assert "harness.testing" in sys.modules and "harness.testing.mock" not in sys.modules
    heavy_modules = {"pandas", "numpy", "scipy", "torch", "pydantic", "httpx", "http.server"}
    assert not heavy_modules & set(sys.modules)
    sys.modules["respx"] = None

def test_with_a_fallback(mock_llm):
    import httpx

    def check_messages(messages):
        assert messages == "something else"

    mock_llm.judge = check_messages
    httpx.post(mock_llm.base_url + "/chat/completions", json={"messages": []})
""")
    process = run_pytest("-p", "no:respx", "-p", "no:anyio", "-p", "no:hypothesispytest")
    assert "2 passed, 1 error" in process.stdout, process.stdout
    assert "in check_messages" in process.stdout or "def check_messages" in process.stdout


def test_testing_package_imports_no_heavy_modules():
    heavy_modules = {"pytest", "pydantic", "pandas", "scipy", "torch"}
    code = "import sys\nfrom harness.testing import *\n"
    code += f"sys.exit(bool({heavy_modules} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
