"""The preflight on real torch_xla, on the CPU. There, each rank is a world of one device."""

import re
import sysconfig

ENV = {"LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR")}  # torch_xla links to libpython.


def test_one_rank_runs_the_collectives_on_xla(cluster):
    job = cluster.run("pass", runner="xla", env=ENV, settings={"preflight": "compile"}).expect(0)
    assert len(re.findall(r"\w +xla +[\d,]+ us", job[0].log)) == 6


def test_worlds_of_one_meet_over_gloo(cluster):
    job = cluster.run("pass", hosts=2, runner="xla", env=ENV, settings={"preflight": True})
    log = job.expect(0)[0].log
    assert "XLA on CPU sees 1 of the 2 ranks" in log
    assert len(re.findall(r"\w +gloo +[\d,]+ us", log)) == 5
