import shutil
from pathlib import Path

import pytest


@pytest.fixture(params=sorted(Path(__file__).parent.glob("release-*")), ids=lambda path: path.name)
def release_files(request):
    """Copies what a release wrote into the working directory. If a test on them fails, users
    would lose data: fix the code, and never the files."""
    shutil.copytree(request.param, ".", dirs_exist_ok=True)
