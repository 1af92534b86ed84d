"""The linear SVM solver for equation 1, also used for exemplar SVMs and part models."""
