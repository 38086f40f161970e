"""The manual's examples run, and its links and lists are complete."""

import re
import subprocess
import sys

import matplotlib
import pytest

from gpucg.estimators.parameters import FIELDS
from gpucg.jobs.jobfile import read_job
from gpucg.jobs.schema import DataSection
from tests.jobs import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_examples_run_and_links_resolve(page, tmp_path, monkeypatch):
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "configs").symlink_to(ROOT / "configs")
    if page.stem == "gpus-and-clusters":  # MPI must not start in this process, which goes on to launch ranks
        for code in blocks(page, "python"):
            subprocess.run([sys.executable, "-c", code], check=True)
    else:
        exec("\n".join(blocks(page, "python")), {})
    for text in blocks(page, "yaml"):
        (tmp_path / "job.yaml").write_text(text)
        assert read_job(tmp_path / "job.yaml").data.target
    for link in re.findall(r"\]\(([^)#]+)", page.read_text()):
        assert (page.parent / link).exists(), link


def test_every_setting_is_documented():
    assert [name for name in FIELDS if f"`{name}`" not in (ROOT / "docs/api.md").read_text()] == []
    assert [
        name for name in DataSection.model_fields if not re.search(f"{name}[`:]", (ROOT / "docs/jobs.md").read_text())
    ] == []
