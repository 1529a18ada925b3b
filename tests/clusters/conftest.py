import itertools

import pytest

from tests.clusters.site import Site
from tests.clusters.testbed import Testbed

_numbers = itertools.count()


@pytest.fixture(scope="session")
def testbed():
    with Testbed() as bed:
        yield bed


@pytest.fixture
def bed(testbed):
    yield testbed
    testbed.restore()


@pytest.fixture
def site(bed):
    return Site(bed, f"site-{next(_numbers)}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped:
        report.outcome, report.longrepr = "failed", "a cluster test may not be skipped"
    return report
