"""The wheel, in a new environment outside the checkout, with no extras."""

import json
import subprocess
import sys
from email import message_from_bytes
from pathlib import Path
from zipfile import ZipFile

import pytest
from packaging.requirements import Requirement


def run_command(*command):
    return subprocess.run(command, capture_output=True, text=True)


def read_dev_requirements(wheel_path, python_version):
    with ZipFile(wheel_path) as wheel:
        [metadata_name] = (name for name in wheel.namelist() if name.endswith("/METADATA"))
        metadata = message_from_bytes(wheel.read(metadata_name))
    environment = {"extra": "dev", "python_version": python_version}
    return {
        requirement.name
        for requirement in map(Requirement, metadata.get_all("Requires-Dist"))
        if requirement.marker and requirement.marker.evaluate(environment)
    }


@pytest.mark.slow
def test_wheel_installs_and_runs_without_extras():
    assert (
        run_command(
            sys.executable, "-m", "build", "--outdir", "dist", Path(__file__).parents[1]
        ).returncode
        == 0
    )
    [wheel] = Path("dist").glob("*.whl")
    names = ZipFile(wheel).namelist()
    assert {name.split("/")[0] for name in names if ".dist-info" not in name} == {"harness"}
    assert "harness/py.typed" in names
    omitted_names = read_dev_requirements(wheel, "3.14") - read_dev_requirements(wheel, "3.15")
    assert omitted_names == {"usearch", "ir-datasets"}
    run_command(sys.executable, "-m", "venv", "new")
    assert run_command("new/bin/pip", "install", "--no-compile", wheel).returncode == 0

    command = "new/bin/rerank-harness"
    demo_result = run_command(command, "demo", "--out", "demo")
    assert (demo_result.returncode, "simulated" in demo_result.stderr) == (0, True)
    assert f"{wheel.resolve()}[local]" in demo_result.stderr
    assert json.loads(Path("demo/summary.json").read_text())["simulated"]
    assert run_command(command, "init").returncode == 0
    assert run_command(command, "run", "experiment.toml", "--out", "out").returncode == 0
    with Path("experiment.toml").open("a") as file:
        file.write('[systems.dense]\nkind = "two-tower"\n')
    missing_extra_result = run_command(command, "run", "experiment.toml", "--out", "out")
    assert (
        missing_extra_result.returncode,
        f"{wheel.resolve()}[local]" in missing_extra_result.stderr,
    ) == (2, True)
