"""An exported model's detections as CSV, for `mixdet evaluate`. It does not import mixdet.

    mixdet export MODEL -o model.onnx --threshold 0
    python benchmarks/exported.py model.onnx IMAGE... > detections.csv
    mixdet evaluate DATA detections.csv

It needs onnxruntime, numpy and Pillow. RUNTIME=openvino runs the graph with OpenVINO instead.
"""

import csv
import json
import os
import sys

import numpy as np
import onnxruntime
from PIL import Image, ImageOps


def main(model: str, *paths: str) -> None:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options)
    labels = json.loads(session.get_modelmeta().custom_metadata_map["labels"])
    compiled = None
    if os.environ.get("RUNTIME") == "openvino":
        import openvino

        settings = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
        compiled = openvino.Core().compile_model(model, "CPU", settings)
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["image", "label", "score", "xmin", "ymin", "xmax", "ymax"])
    for path in paths:
        image = np.asarray(ImageOps.exif_transpose(Image.open(path)).convert("RGB"))
        outputs = compiled(image).values() if compiled else session.run(None, {"image": image})
        for box, score, class_id in zip(*outputs, strict=True):
            writer.writerow([path, labels[class_id], score, *box])


if __name__ == "__main__":
    main(*sys.argv[1:])
