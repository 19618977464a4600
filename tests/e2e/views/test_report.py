"""`ensemble report`, in a real browser."""

import re
from pathlib import Path

import pytest

from ensemble.journal import records
from ensemble.model.attempt import Usage
from ensemble.model.cause import Cause
from ensemble.views.report import page
from tests.support import product
from tests.support.browser import Browser
from tests.support.needs import need
from tests.support.pooled_records import overlapping_jobs
from tests.support.simulator.played_session import Simulation
from tests.support.simulator.specs import bag, node, pipeline, stage, task
from tests.support.simulator.workers import FAILURE, Fate


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    need("chromium", "chromedriver")
    started = Browser(tmp_path_factory.mktemp("profile"))
    yield started
    started.driver.quit()


@pytest.fixture
def show(browser):
    def show(played, scheme="light"):
        Path("report.html").write_text(page.render(played.observer(), played.now))
        browser.open(Path("report.html"), scheme)

    yield show
    assert browser.complaints() == []


def style(browser, name):
    return browser.value(f"colour('{name}')")


def small_run():
    """After 10 s, `solver` fills n0 and n1 for 40 s, and `bad` half of n2 for 20 s. `fit` follows `solver`."""
    main = pipeline("p", stage("solve", task("solver", 4, 2, 1)), stage("fit", task("fit", cores=4)))
    fates = {
        "solver": Fate(40),
        "bad": Fate(20, FAILURE, stderr="out of range\n"),
        "fit": Fate(20, None, Usage(20, 9)),
    }
    played = Simulation(
        [main, pipeline("q", stage("side", task("bad", cores=2)))], lambda t: fates[t.spec.name]
    )
    return played.start(3, node(4, gpus=2), start_up=10).run()


def test_jobs_that_overlap_get_rows_of_their_own_on_one_axis(browser, show):
    show(overlapping_jobs())
    assert browser.value("[LENGTH, ROWS, mostOf('cores')]") == [900, 3, 8]
    places = {"idle": (90, 1.5), "preempted": (400, 2.5), "stage0": (700, 0.2)}
    for name, place in places.items():
        assert browser.colour_at(*place) == style(browser, name), name
    assert browser.colour_at(270, 1.5) == "#000000", "nothing is drawn on a node that has been given back"
    browser.mouse((400, 2.5))
    assert "preempted, 6 min 0 s on n1, in Slurm job 103 (pool post)" in browser.find("#task").text
    assert browser.texts("#accounts tr > th:first-child")[1:4] == [
        "Node-minutes",
        "in pool sim",
        "in pool post",
    ]


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_tasks_are_drawn_where_and_when_they_ran(browser, show, scheme):
    show(played := small_run(), scheme)
    row = int(played.named("fit").layout.node_of(0)[1:])
    places = {
        "start_up": (5, 0.5),
        "stage0": (30, 1.8),
        "failed": (25, 2.4),
        "idle": (25, 2.8),
        "stage1": (60, row + 0.8),
    }
    for name, place in places.items():
        assert browser.colour_at(*place) == style(browser, name), name
    assert (style(browser, "page") == "#ffffff") == (scheme == "light")
    assert browser.texts("#legend > span") == ["solve", "fit", "side", "failed", "start-up"]
    # At 20 s, 8 of 12 cores are at work and 2 more are about to be lost.
    for height, name in ((0.6, "stage0"), (0.75, "failed"), (0.9, "idle")):
        at = f"{browser.point(20, 0)[0]}, {round(66 * (1 - height))}"
        pixel = browser.value(f"[...byId('cores').getContext('2d').getImageData({at}, 1, 1).data]")
        assert "#" + bytes(pixel[:3]).hex() == style(browser, name)


def test_the_page_has_the_sums_the_advice_and_the_failures(browser, show):
    show(small_run())
    seconds = browser.value(
        "[...document.querySelectorAll('[data-seconds]')].map(cell => +cell.dataset.seconds)"
    )
    assert seconds[:5] == pytest.approx([30, 100, 10, 70, 210], abs=0.01)
    assert "held 4 cores and used 1" in browser.find("#advice").text
    assert "out of range" in browser.find("#failures pre").text
    browser.find("#failures button").click()
    assert browser.texts("#task h2") == ["q/side/bad FAILED"]


def test_the_mouse_names_selects_and_zooms(browser, show):
    show(small_run())
    browser.mouse((20, 2.2), press=False)
    assert "q/side/bad" in browser.find("#tip").text
    browser.mouse((30, 1.5))
    assert browser.texts("#task .cell.own") == ["2", "2", "3", "3", "GPU 0: rank 2", "GPU 1: rank 3"]
    browser.mouse((20, 1.2), (40, 1.8))
    assert browser.value("[view.from, view.to, view.top, view.bottom]") == pytest.approx(
        [20, 40, 1, 2], abs=0.2
    )
    browser.find("#reset").click()
    assert browser.value("[view.from, view.bottom]") == [0, 3]


def test_tasks_are_found_by_path_node_and_state(browser, show):
    show(small_run())
    for typed, paths in (
        ("SOLV", ["p/solve/solver"]),
        ("n1", ["p/solve/solver"]),
        ("p/", ["p/solve/solver", "p/fit/fit"]),
    ):
        browser.find("#search").clear()
        browser.find("#search").send_keys(typed)
        assert browser.texts("#list button") == paths
    browser.find("#state").send_keys("FAILED")
    assert browser.texts("#list button") == []


def test_names_and_output_stay_text_and_nothing_is_fetched(browser, show):
    markup = "</script><!--<script>\"'><img src=x onerror=document.title=1>&amp; $data \u2028"
    name = markup.replace("/", "")
    played = Simulation(
        [pipeline(name, stage(name, task(name, retries=1), task("wide", cores=3)))],
        lambda t: (
            Fate(9, None, Usage(1, 1)) if t.index else Fate(5, Cause("exit", markup, 0, markup), None, markup)
        ),
        name=name,
        resource=markup,
    )
    played.start({markup: node()}).record(records.Notice(played.now, markup)).run()
    show(played)
    browser.find("#list button").click()
    browser.mouse((2, 0.1), press=False)
    for part in (
        "h1",
        "#tip",
        "#task",
        "#task pre",
        "#advice",
        "#failures pre",
        "#warnings",
        "#list",
    ):
        assert "<img src=x onerror=document.title=1>&amp; $data" in browser.texts(part)[0], part
    assert "<img src=x" in browser.texts("#legend")[0]
    assert browser.value("[document.images.length, document.scripts.length]") == [0, 2]
    assert browser.value("performance.getEntriesByType('resource').length") == 0
    assert not re.search(r"https?:|url\(|@import", Path("report.html").read_text())


def test_jobs_follow_one_another_and_every_attempt_is_kept(browser, show):
    played = Simulation(bag(task("t", cores=4)), lambda _: Fate(30)).start(1).run(20).stop()
    show(played.resume(after=9000).start({"later": node(), "spare": node()}).run())
    assert browser.value("LENGTH") == pytest.approx(50)
    assert [browser.colour_at(seconds, 0.8) for seconds in (10, 35)] == [
        style(browser, name) for name in ("failed", "stage0")
    ]
    assert "1 retried" in browser.find("#failures").text
    browser.find("#list button").click()
    assert "later: rank 0" in browser.find("#task").text
    browser.find("#task dd button").click()
    assert "n0: rank 0" in browser.find("#task").text


def test_one_failure_among_thousands_of_nodes_can_be_seen_and_clicked(browser, show):
    tasks = [task(f"t{i}", cores=4) for i in range(6000)]
    played = (
        Simulation(bag(*tasks), lambda t: Fate(10, FAILURE if t.index == 4000 else None)).start(3000).run()
    )
    show(played)
    row = int(played.named("t4000").layout.node_of(0)[1:])
    shade, tone = (bytes.fromhex(each[1:]) for each in (browser.colour_at(5, row), style(browser, "stage0")))
    assert list(shade) == pytest.approx(list(tone), abs=23)
    assert browser.colour_at(15, row + 8) == style(browser, "failed")
    browser.mouse((15, row + 8))
    assert browser.texts("#task h2") == ["p/s/t4000 FAILED"]


@pytest.mark.parametrize("nodes", [None, {}])
def test_a_session_that_has_not_got_going_has_a_page_too(browser, show, nodes):
    played = Simulation(bag(task("t")))
    show(played if nodes is None else played.start(nodes))
    browser.find("#list button").click()
    assert "never" in browser.find("#task").text
    assert not browser.find("#charts").is_displayed()


def test_the_command_writes_one_file_for_a_real_run():
    product.run({"name": "tiny", "tasks": [{"command": "echo 'a < b' >&2; exit 4"}]}, status=1)
    written = product.ensemble("report", "last").stdout.strip()
    assert re.fullmatch(r"tiny-[\d-]+\.html", written)
    assert "a &lt; b" in Path(written).read_text()
    refused = product.ensemble("report", "last", "-o", "absent/r.html", status=2).stderr
    assert "absent/r.html: cannot write the report: No such file or directory. Give -o" in refused
