"""The box head: proposals from the backbone's tokens, refined and then scored by the mixtures.

The network, proposals, descriptors and scoring are written once, against the Array API: JAX
differentiates them, numpy runs them in calibration, and `graph` traces them into ONNX. Boxes are in
tokens: the side of a patch is 1.
"""
