import os
import subprocess
import sys

from PIL import Image


def test_warm_prevents_compilation_and_heavy_imports(noise, tmp_path):
    def run_mixdet(*arguments):
        command = [sys.executable, "-X", "importtime", "-m", "mixdet", *arguments]
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=True)

    assert run_mixdet("warm").stderr.count("Compiling") == 1
    Image.fromarray(noise(300, 400)).save(tmp_path / "photo.png")
    stderr = run_mixdet("detect", "voc2007-paper", tmp_path / "photo.png").stderr
    assert "Compiling" not in stderr
    imported = {line.split()[-1] for line in stderr.splitlines()}
    assert "numba" in imported
    assert not imported & {"matplotlib", "scipy.linalg", "scipy.special", "sklearn", "onnxruntime"}
