import os

import pytest

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

pytest.register_assert_rewrite("fault_injection")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("gpu"):
        report.outcome, report.longrepr = "failed", f"A skipped test fails in CI: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"A skipped module fails in CI: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def build_in_this_process(request, monkeypatch):
    """Starting Python for each of thousands of tiny builds would take too long, and would hide patches.

    Tests marked `fresh_process`, and every test that runs a script of its own, take the real route.
    """
    if not request.node.get_closest_marker("fresh_process"):
        monkeypatch.setattr(
            "tokenmill.executors.fresh.call", lambda function, *arguments: function(*arguments)
        )


def pytest_configure(config):
    config.addinivalue_line("markers", "fresh_process: tm.build starts a new process, as it does for users")
