"""bfloat16, and the lists of dtypes that include it.

It comes from ml_dtypes, which takes longer to import than all of `core`. So what every program
runs leaves this module alone, and asks `dtypes.is_bfloat16` and `dtypes.is_half` instead.
"""

import ml_dtypes
import numpy as np

from ranvier.core.dtypes import IN_NUMPY, DType, float16

bfloat16: DType = np.dtype(ml_dtypes.bfloat16)

ALL = (*IN_NUMPY[: IN_NUMPY.index(float16)], bfloat16, *IN_NUMPY[IN_NUMPY.index(float16) :])
BY_NAME = {dtype.name: dtype for dtype in ALL}
