"""A script's own classes: no call changes them, for the script or for another call."""

from tests.support import product

CLASSES = """
    import abc, dataclasses, enum, typing
    from ensemble import Executor

    SCALE = 1

    class Base(abc.ABC):
        @abc.abstractmethod
        def scale(self): ...

    class Plain(Base):
        def scale(self): return SCALE

    @dataclasses.dataclass(frozen=True)
    class Data:
        n: int = 1
        def scale(self): return SCALE

    class Slotted:
        __slots__ = ("__n", "__weakref__")
        def __init__(self): self.__n = 1
        def scale(self): return SCALE * self.__n

    @dataclasses.dataclass(slots=True)
    class Lean(Slotted):
        n: int = 1
        def scale(self): return SCALE * self.n

    class Row(typing.NamedTuple):
        n: int = 1
        def scale(self): return SCALE

    class Colour(enum.Enum):
        RED = 1
        def scale(self): return SCALE

    class Oops(Exception):
        def scale(self): return SCALE

    values = [Plain(), Data(), Slotted(), Lean(), Row(), Colour.RED, Oops()]
"""


def test_a_result_leaves_the_scripts_class_as_it_is():
    text = """
    def spoil(value):
        type(value).unit = "the call's"
        return value

    def fail():
        raise Oops

    with Executor(cpus=1) as pool:
        for value in values:
            kind = type(value)
            kind.unit = "old"
            future = pool.submit(spoil, value)
            kind.unit = "new"
            assert type(future.result()) is kind and kind.unit == "new", kind
        assert type(pool.submit(fail).exception()) is Oops
        SCALE = 2
        print([value.scale() for value in values], list(pool.map(lambda value: value.scale(), values)))
    """
    assert product.script(CLASSES + text).stdout == f"{[2] * 7} {[2] * 7}\n"


def test_what_a_call_adds_to_a_class_is_gone_for_the_next():
    text = """
    def count(value):
        kind = type(value)
        kind.calls = getattr(kind, "calls", 0) + 1
        return kind.calls * value.scale(), value

    with Executor(cpus=1) as pool:
        print([calls for calls, _ in pool.map(count, values * 3)])
        assert pool.submit(lambda value: isinstance(value, Plain) and Colour(1).name, Plain()).result() == "RED"
    """
    assert product.script(CLASSES + text).stdout == f"{[1] * 21}\n"
