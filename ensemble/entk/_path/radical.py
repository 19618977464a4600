"""Stands in for the package `radical` in a process that has inherited `sys.path` and nothing else from the script.

Children that multiprocessing spawns are such processes, and they import the script again.
"""

from pkgutil import extend_path

from ensemble.entk import install

__path__: list[str] = extend_path([], __name__)
install()
