"""The package as it is installed: outside the checkout, with its required dependencies alone."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import distribution

import pytest
from packaging.requirements import Requirement

from tests import simulator
from tests.support import ROOT

MISSING_EXTRAS = """
import skestim
model = search.best_estimator_[-1]
uses = {
    "onnx": lambda: model.to_onnx("model.onnx"),
    "parquet": lambda: skestim.parquet_input_fn("rows", feature_cols="a"),
    "plot": lambda: skestim.plot.HistoryDisplay.from_estimator(model),
    "spark": lambda: __import__("skestim.spark"),
    "tensorboard": lambda: skestim.hooks.TensorBoard("logs").on_train_begin(None),
}
for extra, use in uses.items():
    try:
        use()
    except ImportError as error:
        print(error)
"""


def link_requirements(name, site):
    """Give `site` what `name` requires, from here: torch is too large to fetch again."""
    for requirement in map(Requirement, distribution(name).requires or ()):
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            link(requirement.name, site)


def link(name, site):
    found = distribution(name)
    tops = {file.parts[0] for file in found.files} - {"..", "__pycache__"}
    if new := [top for top in tops if not (site / top).exists()]:
        for top in new:
            (site / top).symlink_to(found.locate_file(top))
        link_requirements(name, site)


def new_environment(path):
    venv.create(path)
    return path / sysconfig.get_path("purelib", "venv", {"base": "."})


@pytest.mark.slow
def test_the_wheel_runs_the_readme_and_names_missing_extras(tmp_path):
    source, env = tmp_path / "source", tmp_path / "env"
    shutil.copytree(ROOT / "skestim", source / "skestim")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    site = new_environment(env)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", source], cwd=tmp_path, check=True)
    subprocess.run(
        [*pip, "install", "--no-deps", "--target", site, *tmp_path.glob("*.whl")], check=True
    )
    link_requirements("skestim", site)

    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    command = [env / "bin" / "python", "-I", "-c", example + MISSING_EXTRAS]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert float(result.stdout.split()[0]) > 0.9
    extras = re.findall(r'pip install "\.\[(\w+)\]"', result.stdout)
    assert extras == ["onnx", "parquet", "plot", "spark", "tensorboard"]
    assert (site / "skestim" / "py.typed").exists()


@pytest.mark.slow
def test_the_gpu_benchmark_needs_only_the_required_packages_and_pytest(tmp_path):
    site = new_environment(tmp_path / "env")
    link_requirements("skestim", site)
    link("pytest", site)
    options = ["--out", tmp_path / "gpu.md", "--epochs", "1", "--seconds", "3000"]
    result = subprocess.run(
        [tmp_path / "env" / "bin" / "python", ROOT / "benchmarks" / "gpu.py", *options],
        env=os.environ | simulator.environment("cuda"),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    report = (tmp_path / "gpu.md").read_text()
    assert int(re.search(r"(\d+) passed", report)[1]) > 100
    assert "| plain torch loop |" in report
    assert "| skestim, batched |" in report
