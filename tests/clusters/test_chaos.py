from tests.clusters.chaos import FAULTS, Chaos


def test_one_fault_of_each_kind(site):
    chaos = Chaos(site, seed=1)
    assert chaos.run(len(FAULTS)) > 0
    assert chaos.counts.keys() >= set(FAULTS)
