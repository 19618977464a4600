"""`ensemble status` is run as a command, on a journal that the real core has written."""

import json
import time

from ensemble.journal import records
from tests.support import product
from tests.support.simulator.played_session import Simulation
from tests.support.simulator.specs import pipeline, stage, task


def test_the_command_takes_the_last_session_and_keeps_names_harmless():
    played = Simulation(
        [pipeline("\x1b[2J", stage("a\nb", task("t", cores=4), task("u")))], began=time.time()
    )
    played.start(1).record(records.Notice(played.now, "mind \x07 this"))
    shown = product.ensemble("status").stdout
    assert "4 of 4 cores" in shown
    assert "\x1b" not in shown and "\x07" not in shown
    assert (
        "u: WAITING: it needs 1 core, and 0 cores are free" in product.ensemble("status", "last", "u").stdout
    )
    assert json.loads(product.ensemble("status", "--json").stdout)["counts"]["WAITING"] == 1
