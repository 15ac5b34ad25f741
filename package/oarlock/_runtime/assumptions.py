"""Fail loudly where a library's private struct or name is not as Oarlock assumes."""

import pkgutil
import sys


def _version(library: str) -> str:
    if library == "Python":
        return f"{sys.version.split()[0]} on {sys.platform}"
    module = sys.modules.get(library.lower())
    return str(getattr(module, "__version__", "(version unknown)"))


def require(holds: bool, what: str, library: str) -> None:
    """Raise RuntimeError unless an assumption holds.

    `what` states the assumption, such as "an array's struct starts with its data pointer".
    `library` is "Python" or the name of an imported package, in any case, such as "NumPy".
    """
    if not holds:
        raise RuntimeError(
            f"Oarlock assumes that {what}, which does not hold for {library} {_version(library)}. "
            f"Install a version of {library} that Oarlock's README lists, or upgrade Oarlock"
        )


def require_names(library: str, *names: str) -> None:
    """Raise RuntimeError unless each private name, written ``module:Class.member``, exists."""
    for name in names:
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            require(False, f"{name} exists", library)
