"""Keeps one document for each session and one for each task."""

import re
from itertools import islice
from typing import Any

import pymongo
from pymongo import errors, uri_parser
from pymongo.database import Database

from ensemble.journal.records import SessionEnded
from ensemble.mirrors.documents import Document, Documents
from ensemble.mirrors.sink import Sink
from ensemble.mirrors.timeline import Change

DATABASE = "ensemble"

_INDEXES: dict[str, list[tuple[str, ...]]] = {
    "sessions": [("created",), ("ensemble", "created"), ("session",)],
    "tasks": [("session_id", "state"), ("ensemble", "path"), ("state", "ended")],
}
_DEFAULTS = {
    "serverSelectionTimeoutMS": 3_000,
    "connectTimeoutMS": 10_000,
    "socketTimeoutMS": 30_000,
    # The cursor moves on an acknowledgement, so that has to outlast a crash of the server.
    "journal": True,
    "appName": "ensemble",
}
_WRITES = 1000
_DUPLICATE_KEY = 11000


class Mirror(Sink):
    """Writes the current state of a session and its tasks to MongoDB's `sessions` and `tasks`."""

    # Large, since a task is written once however often it has changed within a batch.
    batch = 500_000

    def __init__(self, url: str, documents: Documents) -> None:
        super().__init__(url, documents)
        self._changed: dict[str, None] = {}
        self._revision = 0
        self._is_ending = False
        self._client: pymongo.MongoClient[Document] | None = None
        self._has_indexes = False

    @staticmethod
    def check(url: str) -> None:
        if url.startswith("mongodb+srv://"):  # pymongo would ask a name server.
            if re.search(r":\d+$", url.split("/")[2]):
                raise ValueError("such a URL has no port")
            url = re.sub(r"(?i)(?<=[?&])srv\w+=[^&]*&?", "", url.replace("+srv", "", 1)).rstrip("?&")
        options = uri_parser.parse_uri(url)["options"]
        if any(name.lower() == "w" and value == 0 for name, value in options.items()):
            raise ValueError("writes that are not acknowledged could go missing")

    def begin(self) -> None:
        """Deletes the session's documents, which may be from records that a salvage has cut off."""
        self._changed.clear()
        database, session = self._database(), self._documents.session_id
        database["tasks"].delete_many({"session_id": session})
        database["sessions"].delete_one({"_id": session})

    def add(self, change: Change) -> None:
        self._revision = change.line
        self._is_ending = change.task is not None and isinstance(change.record, SessionEnded)
        if change.task:
            self._changed[change.task.spec.uid] = None

    def send(self) -> bool:
        documents, uids = self._documents, list(islice(self._changed, _WRITES))
        tasks = documents.timeline.state.tasks
        writes = [
            self._write(f"{documents.session_id}/{uid}", documents.task(tasks[uid]) if uid in tasks else None)
            for uid in uids
        ]
        self._apply("tasks", writes)
        for uid in uids:
            del self._changed[uid]
        # Last, so that a session which has ended has all its tasks.
        if not (self._changed or self._is_ending):
            self._apply("sessions", [self._write(documents.session_id, documents.session())])
        return not self._changed

    def close(self) -> None:
        if self._client:
            self._client.close()

    def describe_error(self, error: Exception) -> str:
        if "AuthenticationFailed" in str(error):  # A second try gets it wrapped in an error of another type.
            return "it refused the user, the password or the authSource"
        if isinstance(error, errors.OperationFailure):
            details = error.details or {}
            first = [*details.get("writeErrors", ()), *details.get("writeConcernErrors", ()), details][0]
            return str(first.get("errmsg", error))
        text = re.split(r" \(configured timeouts|, Timeout: ", str(error))[0]
        if "timed out" in text or text.startswith("No servers found"):
            return "it does not answer"
        return re.sub(r"^\S+:\d+: (\[Errno -?\d+\] )?", "", text)

    def _write(self, key: str, facts: Document | None) -> Any:
        """Returns the operation that replaces a document, or deletes it if `facts` is None.

        Documents are written whole, with names only as values: a `.` or a `$` means nothing there.
        """
        # Two feeders may be at work on one session. The slower one must not undo the other's writes.
        unless_newer = {"_id": key, "revision": {"$lte": self._revision}}
        if facts is None:
            return pymongo.DeleteOne(unless_newer)
        document = {"revision": self._revision, **self._documents.origin(), **facts}
        return pymongo.ReplaceOne(unless_newer, document, upsert=True)

    def _apply(self, collection: str, writes: list[Any]) -> None:
        # A newer document makes the upsert collide. So does an older one that has just been inserted,
        # which the second round replaces.
        for _ in range(2):
            try:
                if writes:
                    self._database()[collection].bulk_write(writes, ordered=False)
                return
            except errors.BulkWriteError as error:
                failures = error.details["writeErrors"]
                if error.details["writeConcernErrors"] or any(f["code"] != _DUPLICATE_KEY for f in failures):
                    raise
                writes = [writes[failure["index"]] for failure in failures]

    def _database(self) -> Database[Document]:
        """Returns the database. The first call connects and creates the indexes."""
        if self._client is None:
            given = {name.lower() for name in re.findall(r"[?&](\w+)=", self._url)}
            defaults: dict[str, Any] = {k: v for k, v in _DEFAULTS.items() if k.lower() not in given}
            self._client = pymongo.MongoClient(self._url, **defaults)
        database = self._client.get_default_database(DATABASE)
        if not self._has_indexes:
            for collection, indexes in _INDEXES.items():
                models = [pymongo.IndexModel([(key, pymongo.ASCENDING) for key in keys]) for keys in indexes]
                database[collection].create_indexes(models)
            self._has_indexes = True
        return database
