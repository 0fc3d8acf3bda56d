"""The live page in Chromium."""

import re
import shlex

import pytest
from playwright.sync_api import expect

from support import trainers
from support.browser import chromium, drawn
from support.pages import HOSTILE, Server, log, started_run, sweep_of
from support.project import ROOT
from support.records import update
from support.waiting import wait_for

pytestmark = pytest.mark.browser

# It logs a loss for each file `go-N` that appears.
STEPPER = """
note("ready")
for step in range(1, 99):
    until(f"go-{step}")
    print(f"step={step} loss={1 / step}", flush=True)
    save(f"step-{step}.pt", step=step)
"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """It must meet no error in a script, and ask nothing of any other host."""
    faults = []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on(
            "console", lambda said: "Content Security" in said.text and faults.append(said.text)
        )
        page.on("request", lambda r: r.url.startswith("http://127.0.0.1:") or faults.append(r.url))
        yield page
    assert faults == []


def chart(page, title, condition=bool):
    return wait_for(lambda: (found := drawn(page, title)) and condition(found) and found)


def labels(page):
    return page.locator("#table tbody th")


def marks(page, title):
    found = "(t) => [...charts.values()].find((c) => c.data.title === t)?.data.marks ?? []"
    return {kind for kind, _, _ in page.evaluate(found, title)}


def test_a_run_appears_and_goes_on_without_a_reload(project, page):
    page.goto(Server(project).address)
    expect(page.locator("#runs")).to_contain_text("No runs yet")
    trainers.start(project, STEPPER, "--name", "first")
    project.write("go-1")
    assert chart(page, "loss")["values"] == [[1]]
    expect(page.locator("#verdict")).to_contain_text("1 run live")
    page.get_by_label("Where").fill("half typed")
    project.write("go-2")
    chart(page, "loss", lambda found: found["values"] == [[1, 0.5]])
    expect(page.locator("#table")).to_contain_text("0.5")
    expect(page.get_by_label("Where")).to_have_value("half typed")
    expect(page.get_by_label("Where")).to_be_focused()

    page.locator("#live").get_by_role("link", name="first").click()
    project.write("go-3")
    expect(page.locator(".log")).to_contain_text("step=3 loss=0.33")
    page.locator(".log pre").select_text()
    project.write("go-4")
    expect(page.locator("#headline")).to_contain_text("loss=0.25")
    assert page.evaluate("getSelection().toString()").split()[-2] == "step=3"
    page.locator("h1").click()
    expect(page.locator(".log")).to_contain_text("step=4")
    project.guard("pause")
    expect(page.locator("#headline")).to_contain_text("Carry on with: guard resume")
    project.guard("resume")
    wait_for(lambda: marks(page, "RAM") == marks(page, "loss") == {"pause", "saved"})


def test_a_real_trainer_that_was_stopped_and_resumed_shows_it(project, page):
    options = "--steps", 10**6, "--log-every", 5, "--workers", 0
    guard = project.start("exec", ROOT / "examples/train.py", *options)
    wait_for(lambda: project.status().get("metrics"))
    project.guard("stop")
    guard.wait()
    page.goto(Server(project).url(f"/runs/{project.latest.name}"))
    expect(page.locator("#headline")).to_contain_text("guard stop was run")
    expect(page.locator("#config")).to_contain_text("0.003")
    stopped_at = chart(page, "loss")["x"][-1]
    project.start(*shlex.split(page.locator("#next code").first.inner_text())[1:])
    chart(page, "loss", lambda found: found["x"][-1] > stopped_at)
    wait_for(lambda: "attempt" in marks(page, "loss") & marks(page, "RAM"))
    expect(page.locator("#headline")).to_contain_text("steps/s")


def test_a_view_is_sorted_filtered_and_grouped_and_its_address_brings_it_back(project, page):
    sweep_of(project)
    page.goto(Server(project).address)
    page.get_by_role("link", name="val_loss").first.click()
    expect(labels(page).first).to_have_text("s,lr=0.1,seed=0")
    page.get_by_label("Where").fill("seed>0")
    page.keyboard.press("Enter")
    expect(labels(page)).to_have_count(4)
    page.get_by_label("Draw s,lr=0.1,seed=1").uncheck()
    chart(page, "val_loss", lambda found: [v[0] for v in found["values"]] == [1.2, 2.1, 2.2])
    page.get_by_role("link", name="Mean across seeds").click()
    expect(labels(page)).to_have_text(["lr=0.1", "lr=0.2"])
    page.get_by_role("link", name="Time").click()
    expect(page).to_have_url(re.compile("x=time"))

    page.reload()
    assert chart(page, "val_loss")["high"][0][0] == pytest.approx(1.6 + 0.5**0.5)
    page.locator(".u-over").hover()
    expect(page.locator(".tooltip")).to_contain_text("lr=0.21.7± 0.71, n=2")
    expect(page.get_by_label("Group by")).to_have_value("lr")
    page.go_back()
    page.go_back()
    expect(labels(page)).to_have_count(4)
    expect(page.get_by_label("Group by")).to_have_value("")


def test_a_spike_stays_and_zooming_finds_its_step(project, page):
    log(started_run(project), "loss", [100 if step == 31_337 else 1 for step in range(100_000)])
    page.goto(Server(project).address)
    whole = chart(page, "loss")
    assert len(whole["x"]) <= 600 and max(whole["high"][0]) == 100
    for low, high in ((30_000, 33_000), (31_200, 31_500)):
        page.locator(".u-over").scroll_into_view_if_needed()
        box, (first, last) = page.locator(".u-over").bounding_box(), drawn(page, "loss")["ends"]
        for step, press in ((low, page.mouse.down), (high, page.mouse.up)):
            page.mouse.move(
                box["x"] + box["width"] * (step - first) / (last - first), box["y"] + 50
            )
            press()
        chart(page, "loss", lambda found, before=last: found["ends"][1] < before)
    zoomed = chart(page, "loss", lambda found: 100 in found["values"][0])
    assert zoomed["x"][zoomed["values"][0].index(100)] == 31_337
    page.get_by_role("link", name="Log scale").click()
    chart(page, "loss", lambda found: max(found["values"][0]) == 2)
    page.locator(".u-over").dblclick()
    chart(page, "loss", lambda found: found["x"] == whole["x"])


def test_it_works_by_keyboard(project, page):
    log(started_run(project, "older"), "loss", [9, 8, 7])
    log(started_run(project, "newer"), "loss", [3, 2, 1])
    page.goto(Server(project).address)
    chart(page, "loss")

    def tab_to(locator):
        for _ in range(40):
            page.keyboard.press("Tab")
            if locator.evaluate("(wanted) => wanted === document.activeElement"):
                return
        pytest.fail(f"Tab never reaches {locator}")

    tab_to(box := page.get_by_label("Draw older"))
    page.keyboard.press("Space")
    chart(page, "loss", lambda found: found["values"] == [[3, 2, 1]])
    expect(box).to_be_focused()
    tab_to(page.locator(".plot"))
    for key in ("End", "ArrowLeft"):
        page.keyboard.press(key)
    expect(page.locator(".tooltip")).to_have_text("step 1newer2")
    for _ in range(2):
        page.keyboard.press("+")
    chart(page, "loss", lambda found: found["ends"] == pytest.approx([0.75, 1.25], abs=0.01))
    tab_to(page.get_by_role("link", name="older"))
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text("older")


def test_a_finger_zooms_and_a_curve_is_smoothed(project, browser):
    log(started_run(project), "loss", [step % 2 for step in range(101)])
    phone = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}
    with browser.new_context(**phone) as context:
        page = context.new_page()
        page.goto(Server(project).address)
        page.get_by_role("link", name="Smooth").tap()
        smooth = chart(page, "loss", lambda found: found["high"][0][50] is not None)
        assert smooth["values"][0][50:52] == [0.4, 0.6]  # the means of five
        assert smooth["high"][0][50:52] == [0, 1]
        page.locator(".u-over").scroll_into_view_if_needed()
        box, screen = page.locator(".u-over").bounding_box(), context.new_cdp_session(page)
        for kind, share in (("Start", 0.2), ("Move", 0.4), ("Move", 0.6), ("End", None)):
            points = [{"x": box["x"] + share * box["width"], "y": box["y"] + 50}] if share else []
            screen.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": points})
        chart(page, "loss", lambda found: found["ends"] == pytest.approx([20, 60], abs=1))


def test_a_lost_connection_is_shown_and_mended(project, page):
    log(run := started_run(project), "loss", [3])
    server = Server(project)
    page.goto(server.address)
    chart(page, "loss")
    server.stop()
    expect(page.locator("#connection")).to_contain_text("No connection")
    log(run, "loss", [2], first_step=1)
    Server(project, port=server.port)
    expect(page.locator("#connection")).to_have_text("● live")
    chart(page, "loss", lambda found: found["values"] == [[3, 2]])


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_odd_words_and_values_stay_text_and_fit_a_phone(project, page, scheme):
    run = started_run(project, config={"note": HOSTILE * 9})
    update(run, name=HOSTILE * 3)
    series = {'"><img src=x>': [1], "tiny": [1e-300, 0], "huge": [1e149, -1e149], "flat": [0, 0]}
    for name, values in (series | {"loss": [float("nan")] * 2}).items():
        log(run, name, values)
    run.log_file.write_text(HOSTILE * 50)
    page.set_viewport_size({"width": 360, "height": 740})
    page.emulate_media(color_scheme=scheme)
    server = Server(project)
    for address in (server.url(), server.url(f"/runs/{run.id}", log=1)):
        page.goto(address)
        expect(page.locator("figure")).to_have_count(5)
        for plot in page.locator(".u-over").all():
            plot.hover()
        expect(page.locator("main script, main img")).to_have_count(0)
        assert page.evaluate("document.documentElement.scrollWidth") == 360
