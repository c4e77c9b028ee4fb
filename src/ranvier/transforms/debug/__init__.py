"""Looking inside traced and compiled functions."""

from ranvier.transforms.debug.callbacks import callback, print
from ranvier.transforms.debug.nans import check_nans

__all__ = ["callback", "check_nans", "print"]
