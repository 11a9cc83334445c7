"""A file is replaced whole, and stays the file that it was to those who use it."""

import os
import stat
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import skestim
from skestim import TorchClassifier
from skestim.nn import MLP
from tests.support import blobs

X, Y = blobs()
needs_posix = pytest.mark.skipif(sys.platform == "win32", reason="it has other permissions")


@pytest.fixture(scope="module")
def models():
    return [TorchClassifier(MLP, max_epochs=1, random_state=seed).fit(X, Y) for seed in range(2)]


def test_saves_to_one_path_all_succeed_and_a_reader_always_finds_a_whole_file(models, tmp_path):
    models[0].save(path := tmp_path / "model")

    def save_and_load(model):
        model.save(path)
        return skestim.load(path).predict_proba(X).tobytes()

    with ThreadPoolExecutor(4) as pool:
        loaded = set(pool.map(save_and_load, models * 20))
    assert loaded <= {model.predict_proba(X).tobytes() for model in models}
    assert list(tmp_path.iterdir()) == [path]


@needs_posix
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666])
def test_a_file_keeps_its_permissions_also_while_it_is_written(mode, models, tmp_path, monkeypatch):
    models[0].save(path := tmp_path / "model")
    path.chmod(mode)
    seen = []
    monkeypatch.setattr(os, "fsync", lambda file: seen.append(os.fstat(file).st_mode))
    models[1].save(path)
    assert list(map(stat.S_IMODE, [*seen, path.stat().st_mode])) == [mode, mode]


@needs_posix
def test_a_new_file_has_the_permissions_of_any_other(models, tmp_path):
    models[0].save(tmp_path / "model")
    (tmp_path / "other").touch()
    assert (tmp_path / "model").stat().st_mode == (tmp_path / "other").stat().st_mode


@needs_posix
def test_a_link_stays_a_link(models, tmp_path):
    models[0].save(tmp_path / "first")
    (link := tmp_path / "latest").symlink_to("first")
    models[1].save(link)
    assert link.is_symlink()
    loaded = skestim.load(tmp_path / "first")
    np.testing.assert_array_equal(loaded.predict_proba(X), models[1].predict_proba(X))


def test_a_missing_folder_is_named(models, tmp_path):
    with pytest.raises(FileNotFoundError, match="absent.model: its folder does not exist"):
        models[0].save(tmp_path / "absent" / "model")
