"""`ensemble report`, in a real browser."""

import re
import time
from pathlib import Path

import pytest
from selenium.webdriver import Keys

from ensemble.journal import records
from ensemble.model.attempt import Usage
from ensemble.model.cause import Cause
from ensemble.model.results import Results
from ensemble.views.report import page
from ensemble.views.report.findings import failures
from tests.support import product
from tests.support.browser import Browser
from tests.support.needs import need
from tests.support.pooled_records import overlapping_jobs
from tests.support.report_runs import in_slurm, study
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
    def show(played=None, scheme="light", width=1240):
        """Without a played session, it shows the last real one."""
        if played:
            Path("report.html").write_text(page.render(played.session, played.now))
        else:
            product.ensemble("report", "last", "-o", "report.html")
        browser.resize(width, 800)
        browser.open(Path("report.html"), scheme)

    yield show
    assert browser.complaints() == []


def listed(browser, table="#list"):
    return browser.texts(f"{table} tbody button")


def open_task(browser):
    return browser.value("byId('task').open ? byId('task-title').textContent : null")


def click(browser, selector, text):
    script = "return [...document.querySelectorAll(arguments[0])].find(each => each.textContent.includes(arguments[1]))"
    browser.driver.execute_script(script, selector, text).click()


def search(browser, text):
    browser.find("#search").send_keys(Keys.CONTROL, "a", Keys.NULL, text)
    return listed(browser)


def choose(browser, **choices):
    for name, text in choices.items():
        click(browser, f"#plot-{name} option", text)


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
    places = {"idle": (90, 1.5), "preempted": (400, 2.5), "entry1": (700, 0.2)}
    for name, place in places.items():
        assert browser.colour_at(*place) == style(browser, name), name
    assert browser.colour_at(270, 1.5) == "#000000", "nothing is drawn on a node that has been given back"
    browser.mouse((400, 2.5))
    assert "preempted, 6 min 0 s on n1, in Slurm job 103 (pool post)" in browser.find("#task").text
    assert browser.texts("#accounts td:first-child")[:3] == ["Node minutes", "in pool sim", "in pool post"]
    assert browser.value("lanes.map(lane => lane.map(bar => [bar.start, bar.end]))") == [
        [[0, 360], [540, 900]],
        [[180, 540]],
    ]


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_tasks_are_drawn_where_and_when_they_ran(browser, show, scheme):
    show(played := small_run(), scheme)
    row = int(played.named("fit").layout.node_of(0)[1:])
    places = {
        "start_up": (5, 0.5),
        "entry0": (30, 1.8),
        "failed": (25, 2.4),
        "idle": (25, 2.8),
        "entry1": (60, row + 0.8),
    }
    for name, place in places.items():
        assert browser.colour_at(*place) == style(browser, name), name
    assert (style(browser, "page") == "#ffffff") == (scheme == "light")
    assert browser.texts("#legend > span") == [
        "p/solve/solver",
        "p/fit/fit",
        "q/side/bad",
        "failed",
        "start-up",
    ]
    # At 20 s, 8 of 12 cores are at work and 2 more are about to be lost.
    for height, name in ((0.6, "entry0"), (0.75, "failed"), (0.9, "idle")):
        at = f"{browser.point(20, 0)[0]}, {round(66 * (1 - height))}"
        pixel = browser.value(f"[...byId('cores').getContext('2d').getImageData({at}, 1, 1).data]")
        assert "#" + bytes(pixel[:3]).hex() == style(browser, name)


def test_the_page_has_the_sums_the_advice_and_the_failures(browser, show):
    show(small_run())
    rows = (
        "[...document.querySelectorAll('[data-part]')].map(row => [row.dataset.part, +row.dataset.seconds])"
    )
    assert dict(browser.value(rows)) == pytest.approx(
        {"busy": 110, "work": 100, "failed": 10, "idle": 100, "start_up": 30, "dependencies": 30, "tail": 40},
        abs=0.01,
    )
    assert "q/side/bad failed: out of range" in browser.find("header").text
    assert browser.texts("#chain tbody button") == ["p/solve/solver", "p/fit/fit"]
    assert "more nodes would hardly help" in browser.find("#chain").text
    assert "held 4 cores and used 1" in browser.find("#advice").text
    assert "out of range" in browser.find("#failures pre").text
    browser.find("#failures button").click()
    assert browser.texts("#task h2") == ["q/side/bad FAILED"]


def test_the_mouse_names_selects_and_zooms(browser, show):
    show(small_run())
    browser.mouse((20, 2.2), press=False)
    assert "q/side/bad" in browser.find("#tip").text
    browser.mouse((30, 1.5))
    assert browser.texts("#task .cell.own") == ["0", "1", "2", "3", "GPU 0", "GPU 1"]
    assert browser.texts("#ranks td") == ["2", "0-1", "0-1", "0", "3", "2-3", "2-3", "1"]
    browser.press(Keys.ESCAPE)
    browser.mouse((20, 1.2), (40, 1.8))
    assert browser.value("[view.from, view.to, view.top, view.bottom]") == pytest.approx(
        [20, 40, 1, 2], abs=0.2
    )
    browser.find("#reset").click()
    assert browser.value("[view.from, view.bottom]") == [0, 3]


def test_the_queue_is_on_the_timeline_but_does_not_crowd_out_the_work(browser, show):
    show(in_slurm(bag(task("t", cores=4)), lambda _: Fate(100)).start(1, queue=7200).run())
    ((bar,),) = browser.value("lanes")
    assert [bar[key] for key in ("queued", "start", "end", "waited")] == pytest.approx([0, 10, 110, 7200])
    pixel = browser.value(
        f"[...byId('lanes').getContext('2d').getImageData({browser.point(5, 0)[0]}, 1, 1, 1).data]"
    )
    assert "#" + bytes(pixel[:3]).hex() == style(browser, "queue")
    assert (
        "2 h 0 min" in browser.find("#jobs").text
        and "and 2 h 0 min in the queue" in browser.find("header").text
    )


def test_each_share_of_a_gpu_has_its_own_band(browser, show):
    tasks = bag(*(task(name, gpus=0.5) for name in ("good", "bad", "next")))
    show(
        Simulation(tasks, lambda t: Fate(10, FAILURE) if t.index == 1 else Fate(30))
        .start(1, node(8, gpus=1))
        .run()
    )
    assert browser.value("view.by") == "gpus"
    assert browser.colour_at(2, 0.9) == style(browser, "failed") != browser.colour_at(2, 0.1)
    for place, title in (
        ((5, 0.75), "p/s/bad FAILED"),
        ((5, 0.25), "p/s/good DONE"),
        ((20, 0.75), "p/s/next DONE"),
    ):
        browser.mouse(place)
        assert open_task(browser) == title
        browser.press(Keys.ESCAPE)


def test_tasks_are_sorted_and_found_and_a_reload_keeps_all_that(browser, show):
    pipelines = [pipeline(f"mol-{n}", stage("s", task("a"), task("b"))) for n in range(75)]
    fates = {14: Fate(9, FAILURE, stderr="Negative Jacobian\n"), 101: Fate(500)}
    show(Simulation(pipelines, lambda t: fates.get(t.index, Fate(10 + t.index))).start(75, node(2)).run())
    assert listed(browser)[0] == "mol-7/s/a"
    click(browser, "#list th button", "Time")
    assert listed(browser)[:2] == ["mol-50/s/b", "mol-74/s/b"]
    assert search(browser, "mol-7/*") == ["mol-7/s/b", "mol-7/s/a"]
    assert search(browser, "jacob") == search(browser, "code 1") == ["mol-7/s/a"]
    assert len(search(browser, "n3")) == 2 and search(browser, "[z-a] (") == []
    assert search(browser, "MOL-1[23]/s/?") == ["mol-13/s/b", "mol-13/s/a", "mol-12/s/b", "mol-12/s/a"]
    browser.find("#list tbody button").click()
    browser.driver.refresh()
    assert open_task(browser) == "mol-13/s/b DONE" and listed(browser)[1] == "mol-13/s/a"
    browser.press(Keys.ESCAPE)
    browser.find("#state").send_keys("FAILED")
    assert listed(browser) == [] and "task=" not in browser.driver.current_url


def test_results_are_plotted_with_their_repeats_and_a_point_opens_its_task(browser, show):
    show(study())
    assert [browser.value(f"byId('plot-{name}').value") for name in ("y", "x", "colour")] == [
        "energy",
        "T",
        "model",
    ]
    groups = browser.value(
        "plot.groups.map(group => [group.x, group.points.length, group.mean, group.deviation])"
    )
    assert groups[:3] == [[1, 3, -3, 1], [1, 3, -1.5, 0.5], [2, 3, -4, 1]] and groups[5][:3] == [4, 2, -2.75]
    assert "up to 3 repeats, which differ in seed. Left out: 1 task" in browser.find("#plot-note").text
    assert browser.texts("#plot-legend span") == ["eam", "lj"]
    point = "(point => [point.left, point.top])(plot.points.find(point => point.y === -7))"
    browser.mouse_on("plot", browser.value(point))
    assert open_task(browser) == "p/s/md-4.0-eam-3 DONE"
    assert "T = 4.0, model = eam, seed = 3" in browser.find("#task").text
    browser.press(Keys.ESCAPE)
    click(browser, "#result-table th button", "energy")
    assert listed(browser, "#result-table")[0] == "p/s/md-1.0-lj-1"
    choose(browser, colour="nothing")
    assert "6 tasks, which differ in model and seed" in browser.find("#plot-note").text
    choose(browser, y="drift", x="model", colour="T")
    assert browser.value("[plot.xs.names, plot.points.length]") == [["eam", "lj"], 11]
    choose(browser, y="phase")
    browser.driver.refresh()
    assert browser.value("[plot.ys.names, plot.colours.name]") == [["fluid", "solid"], "T"]
    choose(browser, y="energy")
    browser.find("#log-y").click()
    assert "Left out: 18 tasks" in browser.find("#plot-note").text
    choose(browser, of="mean")
    assert browser.value("plot.points.map(point => point.y)") == [7, 7, 7]
    click(browser, "#workflow .entry", "3 done")
    assert listed(browser) == ["p/s/mean-1.0", "p/s/mean-2.0", "p/s/mean-4.0"]


def test_the_keyboard_alone_is_enough_in_a_narrow_dark_window(browser, show):
    show(played := study(), "dark", width=390)
    assert browser.value("document.documentElement.scrollWidth") == 390
    browser.press(Keys.TAB, Keys.ENTER)
    assert open_task(browser) == "p/s/md-4.0-lj-3 FAILED"
    assert browser.is_in_sight() and browser.is_in_sight("byId('task')")
    browser.press(Keys.ESCAPE)
    assert (open_task(browser), browser.value("document.activeElement.textContent")) == (
        None,
        "p/s/md-4.0-lj-3",
    )
    browser.press(Keys.TAB, Keys.ENTER, *[Keys.TAB] * 4, Keys.LEFT, "+")
    assert browser.value("[document.activeElement.id, (view.to - view.from) / LENGTH]") == [
        "timeline",
        pytest.approx(0.5),
    ]
    browser.press(Keys.ENTER)
    failed = played.named("md-4.0-lj-3")
    before = [
        each
        for each in played.state.tasks.values()
        if each.layout == failed.layout and each.ended == failed.started
    ]
    assert [open_task(browser)] == [f"{each.path} DONE" for each in before]
    browser.press(Keys.ESCAPE, *[Keys.TAB] * 7, Keys.RIGHT, Keys.RIGHT, Keys.UP)
    assert browser.is_in_sight() and "mean of 3: -1.5" in browser.find("#plot-tip").text
    browser.press(Keys.ENTER)
    assert open_task(browser) == "p/s/md-1.0-lj-2 DONE"
    browser.press(Keys.ESCAPE)
    for table in ("#list", "#result-table", "#usage", "#jobs", "#chain"):
        browser.value(f"document.querySelector('{table} tbody tr').scrollIntoView()")
        for cell in ("first-child", "nth-last-child(1 of :not(:empty))"):
            assert browser.is_in_sight(f"document.querySelector('{table} tbody td:{cell}')"), table


def test_all_times_are_in_one_zone_which_is_named(browser, show, monkeypatch):
    played = Simulation(bag(task("t")), began=1e9).start(1).run()
    browser.driver.execute_cdp_cmd("Emulation.setTimezoneOverride", {"timezoneId": "America/Denver"})
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "JST-9")
        time.tzset()
        show(played)
    time.tzset()
    browser.find("#list tbody button").click()
    assert "2001-09-09 10:46:40 JST" in browser.find("#task").text
    assert (
        "2001-09-09 10:46 JST" in browser.texts("header")[0]
        and "JST (UTC+09:00)" in browser.texts("footer")[0]
    )


def test_output_that_the_report_does_not_hold_is_pointed_to(browser, show, monkeypatch):
    monkeypatch.setattr(failures, "OUTPUTS_READ", 2)
    tasks = [task(f"t{i}") for i in range(10)]
    show(Simulation(bag(*tasks), lambda _: Fate(1, FAILURE, stderr="no\n")).start(3).run())
    assert f"ensemble inspect played {tasks[1].uid}" in browser.texts("#failures details")[1]
    click(browser, "#failures button", "2 more")
    assert len(listed(browser)) == 8
    click(browser, "#list button", "t9")
    assert "That of this one is in the sandbox" in browser.find("#task").text
    assert f"sessions/played/sandbox/{tasks[9].uid}" in browser.find("#task").text


def test_names_and_output_stay_text_and_nothing_is_fetched(browser, show):
    markup = "</script><!--<script>\"'><img src=x onerror=document.title=1>&amp; $data \u2028"
    name = markup.replace("/", "")
    played = Simulation(
        [
            pipeline(
                name,
                stage(name, task(name, retries=1), wide := task("wide", cores=3, values=((markup, markup),))),
            )
        ],
        lambda t: (
            Fate(9, None, Usage(1, 1)) if t.index else Fate(5, Cause("exit", markup, 0, markup), None, markup)
        ),
        name=name,
        resource=markup,
    )
    played.start({markup: node()}).record(records.Notice(played.now, markup)).run()
    show(played.record(records.ResultsTaken(played.now, wide.uid, Results("rules", ((markup, markup),)))))
    browser.mouse((2, 0.1), press=False)
    browser.mouse_on("plot", browser.value("[plot.points[0].left, plot.points[0].top]"), press=False)
    browser.find("#list tbody button").click()
    parts = "h1, #tip, #task, #task pre, #advice, #failures pre, #warnings, #list, #chain, #workflow, #submissions"
    for part in (*parts.split(", "), "#plot-x", "#plot-y", "#plot-tip", "#result-table"):
        assert "<img src=x onerror=document.title=1>&amp; $data" in browser.texts(part)[0], part
    assert "<script>" in browser.texts("#legend")[0]
    assert browser.value("[document.images.length, document.scripts.length]") == [0, 2]
    assert browser.value("performance.getEntriesByType('resource').length") == 0
    assert not re.search(r"https?:|url\(|@import", Path("report.html").read_text())


def test_jobs_follow_one_another_and_every_attempt_is_kept(browser, show):
    played = Simulation(bag(task("t", cores=4)), lambda _: Fate(30)).start(1).run(20).stop()
    show(played.resume(after=9000).start({"later": node(), "spare": node()}).run())
    assert browser.value("LENGTH") == pytest.approx(50)
    assert [browser.colour_at(seconds, 0.8) for seconds in (10, 35)] == [
        style(browser, name) for name in ("failed", "entry0")
    ]
    assert "1 retried" in browser.find("#failures").text
    browser.find("#list tbody button").click()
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
    shade, tone = (bytes.fromhex(each[1:]) for each in (browser.colour_at(5, row), style(browser, "entry0")))
    assert list(shade) == pytest.approx(list(tone), abs=23)
    assert browser.colour_at(15, row + 8) == style(browser, "failed")
    browser.mouse((15, row + 8))
    assert browser.texts("#task h2") == ["p/s/t4000 FAILED"]


@pytest.mark.parametrize("nodes", [None, {}])
def test_a_session_that_has_not_got_going_has_a_page_too(browser, show, nodes):
    played = Simulation(bag(task("t")))
    show(played if nodes is None else played.start(nodes))
    browser.find("#list tbody button").click()
    assert "never" in browser.find("#task").text
    assert not browser.find("#charts").is_displayed()


REAL = """
name: tiny
incremental: true
defaults: {retry_pause: 0}
tasks:
  - name: flaky
    retries: 2
    command: echo "error of try $ENSEMBLE_ATTEMPT" >&2; exit $(echo 1 3 0 | cut -d' ' -f$ENSEMBLE_ATTEMPT)
  - name: logged
    sandbox: false
    retries: 1
    command: echo "logged try $ENSEMBLE_ATTEMPT" >&2; test $ENSEMBLE_ATTEMPT = 2
  - {name: lammps, command: "echo 'WARNING: a < b' >&2; echo 'ERROR: Lost atoms'; exit 1"}
  - {name: other, command: "echo 'no such potential' >&2; exit 1"}
"""


def test_a_real_campaign_with_retries_two_errors_and_an_edit(browser, show):
    product.run(REAL, status=1)
    show()
    groups = [
        re.sub(r" \[.*?\] the command exited with", "", text) for text in browser.texts("#failures summary")
    ]
    assert sorted(groups) == [
        "1 failed status 1ERROR: Lost atoms",
        "1 failed status 1no such potential",
        "1 retried status 1error of try 11 task recovered",
        "1 retried status 1logged try 11 task recovered",
        "1 retried status 3error of try 21 task recovered",
    ]
    click(browser, "#list button", "lammps")
    assert browser.texts("#task h3")[:2] == ["The end of its stderr", "The end of its stdout"]
    assert browser.texts("#task pre") == ["WARNING: a < b", "ERROR: Lost atoms"]
    browser.press(Keys.ESCAPE)
    click(browser, "#list button", "flaky")
    browser.find("#task dd button").click()
    browser.driver.refresh()
    assert browser.texts("#task pre") == ["error of try 1"]

    product.run(
        REAL.replace("'ERROR: Lost atoms'; exit 1", "mended") + "  - {name: added, command: 'true'}", status=1
    )
    show()
    assert browser.texts("#submissions summary")[1].startswith(
        "2 3 tasks to run, 2 done and kept ensemble run"
    )
    rows = [text.removesuffix("1") for text in browser.texts("#submissions details:last-of-type tbody tr")]
    assert sorted(rows) == ["it failedother", "it is newadded", "its command changedlammps"]
    assert any(
        "before an edit" in text and "Lost atoms1 task recovered" in text
        for text in browser.texts("#failures summary")
    )
    assert search(browser, "lost atoms") == ["lammps"] and browser.texts("#list td.REPLACED") == ["REPLACED"]

    assert re.fullmatch(r"tiny-[\d-]+\.html", product.ensemble("report", "last").stdout.strip())
    refused = product.ensemble("report", "last", "-o", "absent/r.html", status=2).stderr
    assert "absent/r.html: cannot write the report: No such file or directory. Give -o" in refused
