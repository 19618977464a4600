"""Generates host lists, each with the hosts that it stands for."""

from hypothesis import strategies as st


@st.composite
def ranges(draw):
    """`[01-03,7]`, with the numbers that it stands for."""
    texts, numbers = [], []
    for _ in range(draw(st.integers(1, 3))):
        first, more, width = draw(st.integers(0, 120)), draw(st.integers(0, 4)), draw(st.integers(1, 4))
        texts.append(f"{first:0{width}}-{first + more:0{width}}" if more else f"{first:0{width}}")
        numbers += [f"{number:0{width}}" for number in range(first, first + more + 1)]
    return f"[{','.join(texts)}]", numbers


@st.composite
def host_lists(draw):
    texts, hosts = [], []
    for _ in range(draw(st.integers(1, 3))):
        text, names = "", [""]
        for _ in range(draw(st.integers(1, 2))):
            word = draw(st.sampled_from(["nid", "x1c", "a-b", "r.n"]))
            brackets, numbers = draw(st.one_of(ranges(), st.just(("", [""]))))
            text, names = (
                text + word + brackets,
                [name + word + number for name in names for number in numbers],
            )
        texts.append(text)
        hosts += names
    return ",".join(texts), hosts
