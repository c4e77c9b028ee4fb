# The public face of `ops.random`, so that `import ranvier.random` works.
from ranvier.ops.random import *
from ranvier.ops.random import __all__ as __all__
from ranvier.ops.random import __doc__ as __doc__
