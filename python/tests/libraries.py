"""Runs one unmodified library on ONNX Runtime or on the stand-in, and prints its results as JSON.

The arguments are the library's name, and `onnxruntime` or the stand-in's device.
"""

import json
import sys
import warnings
from pathlib import Path

import numpy as np


def voice(seconds):
    """Bursts of a vowel-like sound, which a voice detector takes for speech."""
    time = np.arange(16000 * seconds) / 16000
    phase = 2 * np.pi * np.cumsum(120 + 30 * np.sin(2 * np.pi * time)) / 16000
    formant = 600 + 250 * np.sin(2 * np.pi * 3 * time)
    sound = sum(np.sin(n * phase) / (1 + ((120 * n - formant) / 150) ** 2) for n in range(1, 30))
    return (0.2 * sound * np.maximum(0, np.sin(np.pi * time))).astype(np.float32)


def silero_vad():
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    model, audio = load_silero_vad(onnx=True), torch.from_numpy(voice(4))
    return get_speech_timestamps(audio, model), model.audio_forward(audio, 16000)[0].tolist()


def rapidocr_onnxruntime():
    import cv2
    from rapidocr_onnxruntime import RapidOCR

    image = np.full((160, 320, 3), 255, np.uint8)
    for row, text in enumerate(["Many lanes", "2048 tasks"]):
        cv2.putText(image, text, (20, 60 + 60 * row), cv2.FONT_HERSHEY_SIMPLEX, 1.2, (0, 0, 0), 2)
    lines, _ = RapidOCR(det_limit_side_len=160)(image)
    assert [line[1].replace(" ", "") for line in lines] == ["Manylanes", "2048tasks"]
    return [line[:2] for line in lines], [float(line[2]) for line in lines]


def magika():
    from magika import Magika

    result = Magika().identify_bytes(Path(json.__file__).read_bytes())
    assert result.output.label == "python"
    return result.output.label, [result.score]


def openwakeword():
    from openwakeword.model import Model

    model, chunks = Model(), (voice(2) * 20000).astype(np.int16).reshape(-1, 1280)
    scores = [model.predict(chunk) for chunk in chunks][-1]
    features = model.preprocessor.feature_buffer[-1] / 100
    return sorted(scores), [float(it) for it in [*map(scores.get, sorted(scores)), *features]]


if __name__ == "__main__":
    library, backend = sys.argv[1:]
    warnings.simplefilter("ignore")
    if backend != "onnxruntime":
        import gpulanes

        gpulanes.onnxruntime.install(backend)
    results = globals()[library]()
    assert (sys.modules["onnxruntime"].__name__ == "onnxruntime") == (backend == "onnxruntime")
    print(json.dumps(results))
