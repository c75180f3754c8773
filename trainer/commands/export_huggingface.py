import sys

from . import export

sys.modules[__name__] = export
