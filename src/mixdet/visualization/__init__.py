"""Drawings of detections, datasets and filters, and HTML reports."""
