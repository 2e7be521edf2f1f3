"""When to check, the verdict, the reaction and the report."""

from .._legacy import add_moved_modules

add_moved_modules(__name__)
