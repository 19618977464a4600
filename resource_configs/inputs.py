"""Defines the base of all mappings that users write, such as a task's fields or a machine file."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, TypeVar

from resource_configs.checkers import Checker, checker, wrong_type
from resource_configs.errors import suggest
from resource_configs.mistakes import key_error, located

_Self = TypeVar("_Self", bound="Input")
_REQUIRED = object()


class _Factory:
    def __init__(self, make: Callable[[], Any]) -> None:
        self.make = make


def Field(*, default_factory: Callable[[], Any]) -> Any:
    """Gives a field a default that is made anew for each object."""
    return _Factory(default_factory)


class Input:  # noqa: PLW1641  (it is mutable)
    """Validates a mapping that a user writes. An unknown key is refused, with the nearest known one.

    A subclass declares its fields by annotations, which `checkers.py` reads. Its methods are named as pydantic's.
    """

    __slots__ = ("__dict__", "_given")
    _given: frozenset[str]

    model_fields: ClassVar[dict[str, Any]] = {}
    """The annotation of each field."""
    required_fields: ClassVar[frozenset[str]]
    _defaults: ClassVar[dict[str, Any]] = {}
    _factories: ClassVar[list[tuple[str, Callable[[], Any]]]]
    _positions: ClassVar[dict[str, int]]
    _checkers: ClassVar[dict[str, Checker]]
    """Those of the fields that have been given so far. A run uses few."""

    def __init_subclass__(cls) -> None:
        own = {
            name: annotation
            for name, annotation in cls.__annotations__.items()
            if not name.startswith("_") and getattr(annotation, "__origin__", None) is not ClassVar
        }
        cls.model_fields = cls.model_fields | own
        cls._defaults = cls._defaults | {name: vars(cls).get(name, _REQUIRED) for name in own}
        defaults = cls._defaults.items()
        cls.required_fields = frozenset(name for name, default in defaults if default is _REQUIRED)
        cls._factories = [(name, each.make) for name, each in defaults if isinstance(each, _Factory)]
        cls._positions = {name: position for position, name in enumerate(cls.model_fields)}
        cls._checkers = {}

    def __init__(self, **data: Any) -> None:
        self._validate(data)

    @classmethod
    def known_keys(cls) -> Iterable[str]:
        return cls.model_fields

    @classmethod
    def respell(cls, data: dict[str, Any]) -> dict[str, Any]:
        """Turns other accepted spellings into field names."""
        return data

    def check_consistency(self) -> None:
        """Raises a `key_error` if fields contradict each other."""

    @classmethod
    def model_validate(cls: type[_Self], data: object) -> _Self:
        """Returns the object that a mapping describes. Raises `ValidationError` for the first mistake."""
        if isinstance(data, cls):
            return data
        if not isinstance(data, Mapping):
            raise wrong_type(dict, data)
        made = object.__new__(cls)
        made._validate(dict(data))
        return made

    @classmethod
    def model_construct(cls: type[_Self], **values: Any) -> _Self:
        """Returns an object with these values, unchecked."""
        made = object.__new__(cls)
        made._fill(values, values)
        return made

    def _validate(self, data: dict[str, Any]) -> None:
        try:
            data = self.respell(data)
            for key in data:
                if key not in self.model_fields:
                    hint = suggest(str(key), self.known_keys())
                    raise key_error(key, f"unknown key. {hint}", kind="unknown_key")
            # `key:` with nothing after it, like None in Python, asks for the default.
            values = {key: value for key, value in data.items() if value is not None}
            for key in sorted(self.required_fields.union(values), key=self._positions.__getitem__):
                if key not in values:
                    raise key_error(key, "this key is required; add it", kind="missing")
                if key not in self._checkers:
                    self._checkers[key] = checker(self.model_fields[key])
                try:
                    values[key] = self._checkers[key](values[key])
                except ValueError as error:
                    raise located(error, key) from None
            self._fill(values, values)
            self.check_consistency()
        except ValueError as error:
            raise located(error) from None

    def _fill(self, values: Mapping[str, Any], given: Iterable[str]) -> None:
        """Takes these values, and the defaults for the rest."""
        own = {**self._defaults, **values}
        for name, make in self._factories:
            if name not in values:
                own[name] = make()
        object.__setattr__(self, "__dict__", own)
        object.__setattr__(self, "_given", frozenset(given))

    def model_copy(self: _Self, update: Mapping[str, Any] | None = None) -> _Self:
        """Returns a shallow copy, with the values in `update` unchecked."""
        made = object.__new__(type(self))
        made._fill({**vars(self), **(update or {})}, self._given.union(update or ()))
        return made

    def model_dump(self, exclude_unset: bool = False, exclude_defaults: bool = False) -> dict[str, Any]:
        """Returns the fields as plain data."""

        def plain(value: Any) -> Any:
            if isinstance(value, Input):
                return value.model_dump(exclude_unset, exclude_defaults)
            if isinstance(value, dict):
                return {key: plain(each) for key, each in value.items()}
            return type(value)(map(plain, value)) if type(value) in (list, tuple) else value

        defaults = vars(self.model_construct()) if exclude_defaults else {}
        return {
            name: plain(value)
            for name, value in self
            if (name in self._given or not exclude_unset) and not (defaults and value == defaults[name])
        }

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return ((name, vars(self)[name]) for name in self.model_fields)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.model_fields:
            object.__setattr__(self, "_given", self._given | {name})
        elif not name.startswith("_"):
            raise ValueError(
                f"{type(self).__name__} has no field {name!r}. {suggest(name, self.model_fields)}"
            )
        object.__setattr__(self, name, value)

    def __eq__(self, other: object) -> bool:
        return vars(self) == vars(other) if type(other) is type(self) else NotImplemented

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self)})"

    # In pydantic's form, which the tasks that are pickled in stored sessions have.
    def __getstate__(self) -> dict[str, Any]:
        return {"__dict__": vars(self), "__pydantic_fields_set__": sorted(self._given)}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self._fill(state["__dict__"], state["__pydantic_fields_set__"])
