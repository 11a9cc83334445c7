"""A list of devices: processes that skestim starts itself."""

import os
import signal
import time
import warnings

import psutil
import pytest

from tests.core.cases import WEIGHTS, X, Y, classifier
from tests.support import Net, assert_same_weights, start_python, weights_of

TWO = ["cpu", "cpu"]


def workers(parent=None):
    children = psutil.Process(parent).children(recursive=True)
    return [child for child in children if "core.launch" in " ".join(child.cmdline())]


def test_a_module_of_a_notebook_trains_as_in_one_process_and_trains_on():
    class Local(Net):
        def forward(self, x):
            return super().forward(x) * 2

    def warn(run):
        warnings.warn("from a hook", stacklevel=1)

    model = classifier(Local, device=TWO, hooks=warn)
    with pytest.warns(UserWarning, match="from a hook"):
        model.fit(X, Y, WEIGHTS)
    alone = classifier(Local).fit(X, Y, WEIGHTS)
    assert_same_weights(model, alone, atol=1e-6)
    assert type(model.module_) is Local
    assert model.score(X, Y) == alone.score(X, Y)
    model.set_params(hooks=None).partial_fit(X, Y)
    assert_same_weights(model, alone.partial_fit(X, Y), atol=1e-6)
    assert not workers()


def test_a_killed_process_is_a_clear_error_and_the_fit_can_be_resumed(tmp_path):
    def die(run):
        if (run.rank, run.epoch) == (1, 3):
            os.kill(os.getpid(), signal.SIGKILL)

    model, start = classifier(device=TWO, model_dir=tmp_path, hooks=die), time.monotonic()
    with pytest.raises(RuntimeError, match="process 1 was killed by SIGKILL"):
        model.fit(X, Y)
    assert time.monotonic() - start < 60
    assert not workers()
    assert not hasattr(model, "module_")
    model.set_params(hooks=None).fit(X, Y, resume=True)
    assert_same_weights(model, classifier().fit(X, Y), atol=1e-6)
    assert model.checkpoint_dir_.parent == tmp_path


def test_the_error_of_one_process_is_raised_and_changes_nothing():
    def fail(run):
        if run.rank:
            raise KeyError("only here")

    model = classifier(warm_start=True).fit(X, Y)
    before = weights_of(model)
    with pytest.raises(KeyError, match="only here"):
        model.set_params(device=TWO, hooks=fail).fit(X, Y)
    assert_same_weights(model, before)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_the_script_and_ctrl_c_keeps_the_steps(number):
    """The script also stands for Windows, whose network interfaces have other names."""
    code = """
        import os, socket
        from tests.core.cases import X, Y, classifier
        socket.if_nameindex = lambda: [(1, "loopback_0"), (2, "ethernet_32768")]

        def hook(run):
            assert "GLOO_SOCKET_IFNAME" not in os.environ and os.read(0, 1) == b""
            if (run.epoch, run.rank) == (2, 0):
                print("training", flush=True)

        model = classifier(device=["cpu", "cpu"], max_epochs=10**6, hooks=hook)
        try:
            model.fit(X, Y)
        except KeyboardInterrupt:
            print(model.global_step_)
    """
    process = start_python(code)
    assert process.stdout.readline() == "training\n"
    children = workers(process.pid)
    assert len(children) == 2
    process.send_signal(number)
    out, _ = process.communicate(timeout=60)
    assert number == signal.SIGKILL or int(out) >= 14
    _, alive = psutil.wait_procs(children, timeout=5)
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in alive)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"device": []}, "list of devices"),
        ({"device": ["cpu", "meta"]}, "list of devices"),
        ({"device": TWO, "distributed": True}, "no list"),
        ({"device": ["cuda:0", "cuda:99"]}, "not available"),
    ],
)
def test_lists_that_cannot_work(arguments, message):
    with pytest.raises(ValueError, match=message):
        classifier(**arguments).fit(X, Y)
