"""Finds nodes for a launcher that takes only a stretch of the job's list of nodes."""

from collections.abc import Mapping

from ensemble.scheduler.node import Batch, Grain, Room, after, size

Assignment = list[tuple[int, Batch]]
"""Nodes by their index, each with the ranks that it gets."""


def assign_in_a_row(
    rooms: Mapping[int, Room], ranks: Batch, grain: Grain, each: int, exact: bool
) -> Assignment | None:
    """Returns the shortest row of these nodes that holds the ranks, and of those the first.

    All nodes between its ends get `each` ranks, and with `exact` the first one too.
    """
    fewest = -(-size(ranks) // each)
    longer, resume_at = None, 0
    for start in sorted(rooms):
        if start < resume_at:
            continue
        assignment: Assignment = []
        waiting, node = ranks, start
        while waiting and node in rooms:
            batch = rooms[node].take(waiting, grain, each)
            if size(batch) < (min(each, size(waiting)) if assignment or exact else 1):
                break
            assignment.append((node, batch))
            waiting, node = after(waiting, batch), node + 1
        if waiting:
            # A row that starts before the node in the way would only have more ranks left for it.
            resume_at = node
        elif len(assignment) == fewest:
            return assignment
        else:
            longer = longer or assignment
    return longer
