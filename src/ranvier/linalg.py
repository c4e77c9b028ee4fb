# The public face of `ops.linalg`, so that `import ranvier.linalg` works.
from ranvier.ops.linalg import *
from ranvier.ops.linalg import __all__ as __all__
from ranvier.ops.linalg import __doc__ as __doc__
