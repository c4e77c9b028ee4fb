# The public face of `ops.linalg`, so that `import ranvier.linalg` works.
from ranvier.core import exports
from ranvier.ops.linalg import *
from ranvier.ops.linalg import __doc__ as __doc__
from ranvier.ops.linalg import factorizations as _results

exports.publish(
    globals(),
    pickled=[
        _results.EighResult,
        _results.LUResult,
        _results.QRResult,
        _results.SVDResult,
        _results.SlogdetResult,
    ],
)
