import re
import runpy

import pytest
from processes import ROOT

PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run_and_their_own_assertions_hold(page):
    for example in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        assert "assert " in example
        exec(example, {})


def test_the_rmsnorm_example_runs(capsys):
    runpy.run_path(str(ROOT / "examples" / "rmsnorm.py"), run_name="__main__")
    assert re.search(r"no kernel ran\. Prewarmed 1|against torch: \d\.\de-03", capsys.readouterr().out)
