#!/usr/bin/env python3
"""Does the job of the `onnx-cases` program through `InferenceSession`, for tests/onnx/backend.py."""

import argparse
import json
from pathlib import Path

import gpulanes
import numpy as np
import onnx


def tensors(folder, role):
    paths = (folder / f"{role}_{index}.pb" for index in range(len(list(folder.glob(f"{role}_*")))))
    return [onnx.numpy_helper.to_array(onnx.load_tensor(path)) for path in paths]


def check(case, tolerance):
    session = gpulanes.InferenceSession(case / "model.onnx")
    folders = sorted(case.glob("test_data_set_*"))
    assert folders
    for folder in folders:
        feed = dict(zip((it.name for it in session.get_inputs()), tensors(folder, "input")))  # noqa: B905
        outputs = zip(session.run(None, feed), tensors(folder, "output"), strict=True)
        for found, expected in outputs:
            relative, absolute = 1e-3, 1e-7
            if expected.dtype.name == "bfloat16":
                expected, relative = expected.astype(np.float32), 1 / 64
            assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
            if expected.dtype.kind != "f":
                np.testing.assert_array_equal(found, expected)
                continue
            if tolerance:
                relative, absolute = 0, tolerance * np.abs(expected[np.isfinite(expected)]).max()
            np.testing.assert_allclose(found.astype(float), expected, relative, absolute)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", required=True)
    parser.add_argument("--tolerance", type=float)
    parser.add_argument("--alone", action="store_true", help="it never runs batches anyway")
    parser.add_argument("cases", nargs="*", type=Path)
    options = parser.parse_args()
    gpulanes.onnxruntime.install(options.device)
    for case in options.cases:
        status, detail = "passed", 0
        try:
            check(case, options.tolerance)
        except gpulanes.Unsupported as error:
            status, detail = "refused", error.items
        except (AssertionError, gpulanes.Error) as error:
            status, detail = "failed", str(error)
        print(json.dumps({"case": str(case), "status": status, "detail": detail}))


if __name__ == "__main__":
    main()
