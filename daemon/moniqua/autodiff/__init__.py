"""Differentiates an ONNX graph into another ONNX graph, which any stock runtime can run."""

from moniqua.autodiff import rules as rules
from moniqua.autodiff.analysis import Blocker, Parameters, parameters
from moniqua.autodiff.builder import PORTABLE, Builder, Forms
from moniqua.autodiff.repair import write_back
from moniqua.autodiff.step import Loss, StepGraph, differentiate, final_activation

__all__ = [
    "PORTABLE",
    "Blocker",
    "Builder",
    "Forms",
    "Loss",
    "Parameters",
    "StepGraph",
    "differentiate",
    "final_activation",
    "parameters",
    "write_back",
]
