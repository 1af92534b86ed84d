"""Evaluation: matching detections to objects, VOC and COCO AP, and detections files."""
