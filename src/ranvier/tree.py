# The public face of `core.tree`, so that `import ranvier.tree` works.
from ranvier.core.tree import *
from ranvier.core.tree import __all__ as __all__
from ranvier.core.tree import __doc__ as __doc__
