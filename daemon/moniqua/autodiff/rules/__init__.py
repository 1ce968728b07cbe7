"""Gradient rules, one module for each family of operators. Importing them fills the tables."""

from moniqua.autodiff.rules import convolution as convolution
from moniqua.autodiff.rules import elementwise as elementwise
from moniqua.autodiff.rules import matrix as matrix
from moniqua.autodiff.rules import movement as movement
from moniqua.autodiff.rules import normalization as normalization
from moniqua.autodiff.rules import pooling as pooling
from moniqua.autodiff.rules import recurrent as recurrent
from moniqua.autodiff.rules import reduction as reduction
