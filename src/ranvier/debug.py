# The public face of `transforms.debug`, so that `import ranvier.debug` works.
from ranvier.transforms.debug import *
from ranvier.transforms.debug import __all__ as __all__
from ranvier.transforms.debug import __doc__ as __doc__
