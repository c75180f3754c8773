import json
import sys

import pytest

from tests.support import SMOOTH, TRAIN, free_port

RANK_0 = """
import resource, sys
from anyrank.general_util.distributed.rendezvous import meet
from anyrank.general_util.distributed.topology import Topology
hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
topology = Topology("torchrun", 0, 1024, master_addr="127.0.0.1", master_port=int(sys.argv[1]))
channels, hosts = meet(topology, 120)
# The store and the gloo groups need as many again.
others = [open("/dev/null") for _ in range(4 * 1024)]
print(len(channels), len(hosts))
"""
PEERS = """
import sys
from concurrent.futures import ThreadPoolExecutor
from anyrank.general_util.distributed.rendezvous import meet
from anyrank.general_util.distributed.topology import Topology
place = {"master_addr": "127.0.0.1", "master_port": int(sys.argv[1])}
with ThreadPoolExecutor(1023) as pool:
    ranks = [Topology("torchrun", rank, 1024, **place) for rank in range(1, 1024)]
    met = list(pool.map(meet, ranks, [120] * 1023))
print({len(hosts) for _, hosts in met})
"""


@pytest.mark.slow
@pytest.mark.cold
def test_1024_ranks_meet_under_the_usual_limit_on_open_files(spawn):
    port = free_port()
    first, peers = (
        spawn(sys.executable, "-c", RANK_0, port),
        spawn(sys.executable, "-c", PEERS, port),
    )
    assert first.finish() == "1023 1024\n"
    assert peers.finish() == "{1024}\n"


@pytest.mark.slow
@pytest.mark.extended
def test_verifying_a_checkpoint_may_take_longer_than_the_time_out(spawn, tmp_path):
    job = [*TRAIN, *SMOOTH, "dist.nproc=2", "scheduler=constant"]
    spawn(*job, "run_dir=run", "trainer.max_steps=3").finish()
    spawn(*job, "run_dir=run", "imports=[slow_disk]", "dist.timeout_s=8").finish()
    assert (tmp_path / "was_slow").exists()
    assert json.loads((tmp_path / "run/run.json").read_text())["attempts"][1]["start_step"] == 3
