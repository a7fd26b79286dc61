"""Every Python block of the manual runs as it stands."""

import re
import sys

import pytest

from tests.support import jobs

PAGES = [jobs.ROOT / "README.md", *sorted((jobs.ROOT / "docs").glob("*.md"))]
BLOCKS = {
    f"{page.stem}-{index}": block
    for page in PAGES
    for index, block in enumerate(re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text()))
}


@pytest.mark.parametrize("name", BLOCKS)
def test_block_runs(name, tmp_path):
    runner = ["-m", "pytest"] if "import pytest" in BLOCKS[name] else []
    script = jobs.write_script(tmp_path, BLOCKS[name])
    done = jobs.call([sys.executable, *runner, script], cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
