"""The backbone: DINOv2, a frozen vision transformer that gives one token per 14-pixel patch."""
