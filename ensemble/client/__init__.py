"""The user's side of a run: checks it, submits it, follows it and cancels it."""
