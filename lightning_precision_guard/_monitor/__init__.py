"""Has no code. The first pickles of a guard name modules in a package of this name."""

from .._legacy import add_moved_modules

add_moved_modules(__name__)
