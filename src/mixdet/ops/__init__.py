"""Array operations: boxes, NMS, column tables and resampling."""
