"""Lets other libraries run their work on an `Executor`. Each module imports only the library that it is named for."""
