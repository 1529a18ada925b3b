import itertools

import pytest

from tests.clusters.kubernetes import Cluster, Namespace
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


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture
def space(cluster, tmp_path, request):
    namespace = Namespace(cluster, f"space-{next(_numbers)}", tmp_path)
    failures = request.session.testsfailed
    yield namespace
    if request.session.testsfailed > failures:
        print(namespace.describe())
    namespace.close()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        # These run apart from the rest: all pods together get the CPU share of one process.
        if "cluster" in item.fixturenames:
            item.add_marker(pytest.mark.kubernetes)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped:
        report.outcome, report.longrepr = "failed", "a cluster test may not be skipped"
    return report
