"""Runs the pilot's real core, and the real code around it, in a world that is only played.

All simulations share `driver`, `workers` and `timeline`. There are three ways in:

- `scripted_run`: a test says what happens next, event by event.
- `played_session`: tasks end by themselves, and the journal goes to a real session, for the views.
- `world`: one seed chooses a workflow, users and faults. The real clients, session layer and journal run as
  `processes` on `hosts`, over `file_system` and `batch_system`, and `truth` and `core_checks` judge them.
"""
