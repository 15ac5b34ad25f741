"""The ParamAttr settings of many parameters, read again only when one may have changed."""

from typing import TYPE_CHECKING, Any

from oarlock._adapters.paddle import Attributes, attributes_in
from oarlock._runtime import lazy

if TYPE_CHECKING:
    from oarlock._runtime.dicts import Snapshot


class ParamAttrs:
    """After a backward pass, reading them all in Python takes as long as a small step."""

    def __init__(self, parameters: list[object]) -> None:
        self._namespaces: list[dict[str, Any]] = list(map(vars, parameters))
        self._attributes: list[Attributes] = []
        self._snapshot: Snapshot | None = None
        #: Each distinct regularizer, and the coefficient that it had.
        self._coefficients: list[tuple[object, object]] = []

    def of(self, index: int) -> Attributes:
        """Return those of one parameter."""
        return attributes_in([self._namespaces[index]])[0]

    def all(self) -> list[Attributes]:
        """Return those of every parameter: the same list, for as long as they are the same."""
        if not (
            self._snapshot
            and self._snapshot.is_current()
            and all(getattr(each, "_coeff", None) is old for each, old in self._coefficients)
        ):
            self._read()
        return self._attributes

    def _read(self) -> None:
        self._attributes = attributes_in(self._namespaces)
        found = {id(own): (own, coefficient) for _, own, coefficient, _ in self._attributes}
        self._coefficients = list(found.values())
        rates = [own.get("optimize_attr") for own in self._namespaces]
        dicts = [*self._namespaces, *(each for each in rates if each is not None)]
        is_plain = all(isinstance(each, dict) for each in dicts)
        snapshot = lazy.module("_runtime.dicts").Snapshot
        self._snapshot = snapshot(dict(enumerate(dicts))) if is_plain else None
