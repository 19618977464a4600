"""Headless Chromium, for the report."""

import os
import shutil

from selenium import webdriver
from selenium.webdriver import ActionChains
from selenium.webdriver.common.actions.action_builder import ActionBuilder

_FLAGS = (
    "--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
    "--disable-component-update", "--disable-sync", "--disable-dev-shm-usage", "--hide-scrollbars",
)  # fmt: skip


class Browser:
    def __init__(self, profile, width=1240, height=1000):
        options = webdriver.ChromeOptions()
        options.binary_location = shutil.which("chromium")
        # Chromium refuses to start as root with its sandbox.
        for flag in (*_FLAGS, f"--user-data-dir={profile}", *["--no-sandbox"] * (os.geteuid() == 0)):
            options.add_argument(flag)
        options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
        # With the driver named, Selenium neither looks for one on the network nor reports its use.
        self.driver = webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver")))
        self.resize(width, height)

    def resize(self, width, height):
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)

    def open(self, path, scheme="light"):
        self.prefer(scheme)
        self.driver.get(
            "about:blank"
        )  # Or the same file, with another address after its #, is not read again.
        self.driver.get(path.absolute().as_uri())
        self.settle()

    def prefer(self, scheme):
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})

    def settle(self):
        """Returns when the next frame has been drawn."""
        self.driver.execute_async_script("requestAnimationFrame(() => requestAnimationFrame(arguments[0]))")

    def value(self, expression):
        return self.driver.execute_script(f"return {expression}")

    def find(self, selector):
        return self.driver.find_element("css selector", selector)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(each => each.textContent)"
        return self.driver.execute_script(script, selector)

    def press(self, *keys):
        """Types into whatever has the focus."""
        ActionChains(self.driver, duration=0).send_keys(*keys).perform()

    def is_in_sight(self, element="document.activeElement"):
        inside = "box.width > 0 && box.left >= -1 && box.right <= innerWidth + 1"
        inside += " && box.bottom > 0 && box.top < innerHeight"
        return self.value(f"(box => {inside})({element}.getBoundingClientRect())")

    def complaints(self):
        return [entry["message"] for entry in self.driver.get_log("browser") if entry["level"] == "SEVERE"]

    def point(self, seconds, row):
        """Where that is on the timeline, within the canvas."""
        return self.value(f"[Math.floor(geometry().x({seconds})), Math.floor(geometry().y({row}))]")

    def colour_at(self, seconds, row):
        x, y = self.point(seconds, row)
        pixel = self.value(f"[...byId('timeline').getContext('2d').getImageData({x}, {y}, 1, 1).data]")
        return "#" + bytes(pixel[:3]).hex()

    def mouse(self, *places, press=True):
        """Moves over the timeline through these (seconds, row), by default with the button held."""
        self.mouse_on("timeline", *(self.point(*place) for place in places), press=press)

    def mouse_on(self, canvas, *points, press=True):
        self.value(f"byId('{canvas}').scrollIntoView({{block: 'center'}})")
        left, top = self.value(f"(box => [box.left, box.top])(byId('{canvas}').getBoundingClientRect())")
        actions = ActionBuilder(self.driver, duration=0)
        for number, (x, y) in enumerate(points):
            actions.pointer_action.move_to_location(round(left + x), round(top + y))
            if press and not number:
                actions.pointer_action.pointer_down()
        if press:
            actions.pointer_action.pointer_up()
        actions.perform()
        self.settle()
