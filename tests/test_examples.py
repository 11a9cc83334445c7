"""The examples and the manual's code run, and the examples learn what they set out to."""

import re
import subprocess
import sys

import pytest

from tests import simulator
from tests.support import NO_GPU, ROOT, run_python

pytestmark = pytest.mark.slow

# What each example prints, and the range that the number after it must lie in.
EXPECTED = {
    "penguins": {"loaded in a new process": (0.95, 1)},
    "claims": {
        "claims in training": (0.98, 1.02),
        "explained for new people": (0.1, 1),
        "90% intervals": (0.88, 0.93),
        "after loading": (0, 0),
    },
    "demand": {
        "April, at the new station": (2, 4),
        "May to July, at the new station": (0, 1),
        "May to July, inside the 90% intervals": (0.8, 1),
    },
    "text_classification": {"Accuracy": (0.95, 1)},
    "tagging": {"Accuracy per word": (0.98, 1)},
    "multilabel_images": {"all labels right": (0.75, 1)},
    "mixture_density": {"Upper peak at x = 2": (1.8, 2.2), "Lower peak at x = 2": (-2.2, -1.8)},
    "fine_tuning": {"Held-out accuracy": (0.9, 1)},
    "prediction_intervals": {"90% intervals": (0.84, 0.97)},
    "variational_autoencoder": {"in place of 64": (0.93, 1)},
    "image_dataset": {"centred digits": (0.88, 1), "shifted digits": (0.8, 1)},
    "graph_classification": {"Cross-validated accuracy": (0.85, 1)},
    "adversarial_training": {
        "plain model under attack": (0, 0.6),
        "robust model under attack": (0.7, 1),
        "robust model on clean images": (0.93, 1),
    },
}
WRITES = {"prediction_intervals": "picture.png", "claims": "claims.safetensors"}


@pytest.mark.parametrize("name", EXPECTED)
def test_example(name, tmp_path):
    written = [tmp_path / WRITES[name]] if name in WRITES else []
    command = [sys.executable, ROOT / "examples" / f"{name}.py", *written]
    result = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr
    for label, (low, high) in EXPECTED[name].items():
        assert low <= float(re.search(rf"{label}: (\S+)", result.stdout)[1]) <= high
    assert all(path.stat().st_size for path in written)


def test_the_demo_on_a_simulated_gpu_gives_the_cpus_result_in_both_ways(tmp_path):
    tune = """
        import functools, sys, joblib
        from examples import penguins
        penguins.TorchClassifier = functools.partial(penguins.TorchClassifier, compile=sys.argv[2])
        penguins.tune_and_save(sys.argv[1])
        model = joblib.load(sys.argv[1])[-1]
        model.predict(penguins.split_table()[1][model.feature_names_in_])
        print(next(model.module_.parameters()).device.type, model.step_report_.partition(":")[0])
    """
    predict = """
        import sys, joblib
        from examples import penguins
        print(joblib.load(sys.argv[1]).predict(penguins.split_table()[1]).tolist())
    """
    predictions, simulated = set(), simulator.environment("cuda")
    for env, compile, report in [
        (NO_GPU, "auto", "cpu replayed"),
        (simulated, "auto", "sim eager"),
        (simulated, "replay", "sim replayed"),
    ]:
        assert run_python(tune, tmp_path / report, compile, env=env).splitlines()[-1] == report
        predictions.add(run_python(predict, tmp_path / report, env=NO_GPU))
    assert len(predictions) == 1


def test_no_example_is_left_out():
    assert {path.stem for path in (ROOT / "examples").glob("*.py")} == {*EXPECTED, "toy_language"}


PAGES = [
    page
    for page in (*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md"))
    if "```python" in page.read_text()
]


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_the_code_of_a_page_runs(page, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    assert run_python("\n".join([*blocks, "print('done')"]), cwd=tmp_path).endswith("done\n")
