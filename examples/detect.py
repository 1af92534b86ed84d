"""python detect.py MODEL.onnx IMAGE"""

import json
import sys

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

session = onnxruntime.InferenceSession(sys.argv[1])
labels = json.loads(session.get_modelmeta().custom_metadata_map["labels"])
image = ImageOps.exif_transpose(Image.open(sys.argv[2])).convert("RGB")
boxes, scores, class_ids = session.run(None, {"image": np.asarray(image)})
for box, score, class_id in zip(boxes, scores, class_ids, strict=True):
    print(labels[class_id], f"{score:.2f}", *(f"{edge:.0f}" for edge in box))
