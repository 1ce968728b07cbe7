"""Differentiates an ONNX graph into another ONNX graph, which any stock runtime can run."""

from moniqua.autodiff import rules as rules
from moniqua.autodiff.analysis import Blocker, Parameters, parameters
from moniqua.autodiff.builder import PORTABLE, Builder, Forms
from moniqua.autodiff.forward import FROZEN, Norm
from moniqua.autodiff.importing import imported
from moniqua.autodiff.repair import with_weights_as_inputs, write_back, written_back
from moniqua.autodiff.step import Loss, SizeError, StepGraph, differentiate, final_activation

__all__ = [
    "FROZEN",
    "PORTABLE",
    "Blocker",
    "Builder",
    "Forms",
    "Loss",
    "Norm",
    "Parameters",
    "SizeError",
    "StepGraph",
    "differentiate",
    "final_activation",
    "imported",
    "parameters",
    "with_weights_as_inputs",
    "write_back",
    "written_back",
]
