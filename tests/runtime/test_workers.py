"""Worker processes compute as the caller's process would."""

from tests.support import run_python

CODE = """
    import os, sys, torch
    from skestim import BatchedGridSearchCV, TorchClassifier
    from tests.support import Net, blobs, tf32_flags as flags

    class Checking(Net):
        def __init__(self, n_features, n_outputs, expected, parent):
            super().__init__(n_features, n_outputs)
            self.expected, self.parent = expected, parent

        def forward(self, x):
            is_right = flags() == self.expected and os.getpid() != self.parent
            assert is_right or not self.training, flags()
            return super().forward(x)

    fresh = flags()
    for setting in sys.argv[1:]:
        before = flags()
        exec(setting)
        assert flags() not in (fresh, before)
        params = {"expected": flags(), "parent": os.getpid()}
        model = TorchClassifier(Checking, module_params=params, max_epochs=1, device="cpu")
        search = BatchedGridSearchCV(model, {"lr": [0.1]}, cv=2, n_jobs=2, refit=False)
        search.set_params(error_score="raise").fit(*blobs())
    model.set_params(device=["cpu", "cpu"]).fit(*blobs())

    # joblib uses its workers again, for other things.
    import joblib
    assert joblib.Parallel(2)(joblib.delayed(flags)() for _ in range(4)) == [fresh] * 4
"""


def test_workers_get_the_callers_tf32_settings():
    older = "torch.backends.cudnn.allow_tf32 = False; torch.set_float32_matmul_precision('high')"
    newer = "torch.backends.cudnn.conv.fp32_precision = 'tf32'"
    assert run_python(CODE, older, newer) == ""
