"""A real Chromium."""

import os
import shutil

import pytest

OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


def chromium_path():
    names = "chromium", "chromium-browser", "google-chrome"
    if (path := next(filter(None, map(shutil.which, names)), None)) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Chromium")
    return path
