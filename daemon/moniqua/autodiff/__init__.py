"""Differentiates an ONNX graph into another ONNX graph, which any stock runtime can run."""

from moniqua.autodiff import rules as rules
from moniqua.autodiff.analysis import Blocker, Parameters, parameters
from moniqua.autodiff.builder import PORTABLE, Builder, Forms
from moniqua.autodiff.forward import FROZEN, Norm
from moniqua.autodiff.repair import with_weights_as_inputs, write_back
from moniqua.autodiff.step import Loss, StepGraph, differentiate, final_activation

__all__ = [
    "FROZEN",
    "PORTABLE",
    "Blocker",
    "Builder",
    "Forms",
    "Loss",
    "Norm",
    "Parameters",
    "StepGraph",
    "differentiate",
    "final_activation",
    "parameters",
    "with_weights_as_inputs",
    "write_back",
]
