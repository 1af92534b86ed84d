"""Data sets: annotation readers, validation, splits, duplicate detection and synthetic scenes."""
