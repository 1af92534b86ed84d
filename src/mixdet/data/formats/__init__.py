"""One module per annotation format. `read.AnnotationFormat` is their interface."""
