"""New Python processes that do not each spend seconds on importing torch and scikit-learn.

A server imports those once, and forks for each script. It never imports skestim or runs a test, so
a script still knows nothing of the process that asked for it.
"""

import atexit
import gc
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

LIBRARIES = ("torch", "pandas", "sklearn.model_selection", "sklearn.feature_selection")
IS_AVAILABLE = sys.platform == "linux"


def run(code, args, cwd, env, timeout):
    """Run `code` as ``python -c`` would. Return its exit code, its output and its errors."""
    server = _server()
    with tempfile.TemporaryDirectory() as folder:
        streams = [os.path.join(folder, name) for name in ("out", "err")]
        request = [code, args, os.path.abspath(cwd or "."), env, streams, timeout]
        print(json.dumps(request), file=server.stdin, flush=True)
        return int(server.stdout.readline()), *(Path(name).read_text() for name in streams)


@cache
def _server():
    command = [sys.executable, "-c", "exec(__import__('tests.forks').forks.serve())"]
    paths = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.getenv("PYTHONPATH")]))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    server = subprocess.Popen(command, env={**os.environ, "PYTHONPATH": paths}, text=True, **pipes)
    atexit.register(server.communicate)
    return server


def serve():
    """Fork for each request. This returns only in a child, with the code that it is to run."""
    gc.disable()
    for name in LIBRARIES:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    for line in sys.stdin:
        if os.fork() == 0:
            return _become_script(*json.loads(line))
        print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
    os._exit(0)


def _become_script(code, args, cwd, env, streams, timeout):
    os.chdir(cwd)
    os.environ.update(env)
    sys.argv[1:] = args
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for descriptor, name in enumerate(streams, start=1):
        os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT), descriptor)
    # New processes would not all draw the same numbers.
    sys.modules["numpy"].random.seed()
    sys.modules["torch"].default_generator.seed()
    signal.alarm(timeout)
    return code
