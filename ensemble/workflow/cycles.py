"""Finds cycles in a graph that is given by a function, without recursion."""

from collections.abc import Callable, Iterable, Iterator

Edges = Callable[[str], Iterable[str]]


def components(roots: Iterable[str], edges: Edges) -> Iterator[list[str]]:
    """Yields the strongly connected components that the roots lead to, but for those of one node.

    So each has a cycle, and every cycle lies within one. This is Gabow's path-based search.
    """
    placed = -1
    depths: dict[str, int] = {}
    """Where each node is among the `unplaced`, or that it is `placed` in a component."""
    unplaced: list[str] = []
    starts: list[int] = []
    """Where the components that may yet merge begin among the `unplaced`."""
    path = [("", iter(roots))]
    while path:
        node, neighbours = path[-1]
        for neighbour in neighbours:
            if (depth := depths.get(neighbour)) is None:
                depths[neighbour] = len(unplaced)
                starts.append(len(unplaced))
                unplaced.append(neighbour)
                path.append((neighbour, iter(edges(neighbour))))
                break
            while depth != placed and starts[-1] > depth:
                starts.pop()
        else:
            path.pop()
            if path and starts[-1] == depths[node]:
                component = unplaced[starts.pop() :]
                del unplaced[-len(component) :]
                for member in component:
                    depths[member] = placed
                if len(component) > 1:
                    yield component


def shortest_cycle(start: str, edges: Edges) -> list[str]:
    """Returns the nodes of a shortest way from `start` back to it, beginning with `start`. There has to be one."""
    reached_from: dict[str, str] = {}
    line = [start]
    for node in line:  # It grows as it is read.
        for neighbour in edges(node):
            if neighbour not in reached_from:
                reached_from[neighbour] = node
                line.append(neighbour)
        if start in reached_from:
            break
    cycle = [reached_from[start]]
    while cycle[-1] != start:
        cycle.append(reached_from[cycle[-1]])
    return cycle[::-1]
