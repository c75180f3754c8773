from .schema import BUILT_IN  # noqa: F401
from .targets import import_modules  # noqa: F401
