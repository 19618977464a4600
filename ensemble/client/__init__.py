"""The client is the user's side of a run: it checks it, submits it, follows it and cancels it."""
