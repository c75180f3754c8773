import pytest

from anyrank.general_util.distributed.processes import choose_threads
from anyrank.general_util.distributed.rendezvous import candidate_ports
from anyrank.general_util.distributed.slurm import current_job_id, parse_duration
from anyrank.general_util.distributed.topology import Mesh, read_topology, tasks_per_node
from anyrank.general_util.errors import UserError

JOB = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_JOB_NODELIST": "a[1-9]"}
STEP = JOB | {
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "7",
    "SLURM_STEP_NODELIST": "n[008-011]",
    "SLURM_STEP_TASKS_PER_NODE": "2(x3),1",
    "SLURM_PROCID": "3",
    "SLURM_NODEID": "3",
    "SLURM_LOCALID": "0",
}
RANKED = {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1", "MASTER_ADDR": "m", "MASTER_PORT": "9"}
TORCHRUN = RANKED | {"LOCAL_WORLD_SIZE": "4", "TORCHELASTIC_RUN_ID": "none"}
POD = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "m", "MASTER_PORT": "9"}
MPI = {f"OMPI_COMM_WORLD_{name}": "1" for name in ("RANK", "LOCAL_RANK")}
MPI |= {"OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_LOCAL_SIZE": "2"}
ALONE = ("none", 0, 1, 0, 1, "127.0.0.1", None)


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({}, ALONE),
        ({"MASTER_ADDR": "left-over", "MASTER_PORT": "9", "WORLD_SIZE": "4"}, ALONE),
        (JOB | {"SLURM_PROCID": "0"}, ALONE),
        (STEP | {"SLURM_PTY_PORT": "1"}, ALONE),
        (STEP | {"SLURM_STEP_ID": "4294967290"}, ALONE),
        (STEP, ("slurm", 3, 7, 0, 1, "n008", None)),
        (STEP | POD, ("slurm", 3, 7, 0, 1, "m", 9)),
        (STEP | TORCHRUN, ("torchrun", 5, 8, 1, 4, "m", None)),
        (RANKED | {"LOCAL_SIZE": "4", "CROSS_SIZE": "2"}, ("deepspeed", 5, 8, 1, 4, "m", 9)),
        (POD, ("pods", 1, 2, 0, 1, "m", 9)),
        (POD | {"WORLD_SIZE": "16", "PET_NNODES": "2"}, ("pods", 1, 2, 0, 1, "m", 9)),
        (JOB | MPI, ("mpirun", 1, 4, 1, 2, "a1", None)),
    ],
)
def test_each_launchers_environment_gives_its_topology(env, expected):
    assert tuple(vars(read_topology(env)).values())[:7] == expected


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (MPI, {}, "MASTER_ADDR"),
        (STEP | {"SLURM_STEP_NODELIST": "n[1"}, {}, "MASTER_ADDR"),
        (STEP | {"SLURM_STEP_NODELIST": "n[a]"}, {}, "MASTER_ADDR"),
        (POD | {"RANK": "2"}, {}, "rank 2 of 2"),
        (POD | {"MASTER_PORT": "http"}, {}, "MASTER_PORT must be"),
        ({}, {"nnodes": 2}, "dist.node_rank"),
        ({}, {"init_method": "file:///x"}, "tcp://HOST:PORT"),
    ],
)
def test_an_impossible_environment_is_explained(env, options, message):
    with pytest.raises(UserError, match=message):
        read_topology(env, **options)


def test_ports_are_shared_within_a_step_and_differ_between_steps():
    ports = candidate_ports(read_topology(STEP))
    assert ports == candidate_ports(read_topology(STEP | {"SLURM_PROCID": "0"}))
    for other in ({"SLURM_STEP_ID": "1"}, {"SLURM_JOB_ID": "8"}):
        assert not set(ports) & set(candidate_ports(read_topology(STEP | other)))


def test_a_pod_numbers_its_ranks_after_the_earlier_pods():
    ranks = read_topology(POD).fanned_out(4)
    assert [(t.rank, t.world_size, t.local_rank) for t in ranks] == [
        (4 + n, 8, n) for n in range(4)
    ]
    assert read_topology(ranks[2].as_environment()) == ranks[2]


def test_the_mesh_keeps_tensor_peers_together():
    meshes = [Mesh.of(rank, 8, tensor=2, pipeline=2) for rank in range(8)]
    assert [f"{m.data_rank}{m.pipeline_rank}{m.tensor_rank}" for m in meshes] == [
        f"{rank:03b}" for rank in range(8)
    ]
    with pytest.raises(UserError, match="tensor_parallel=3 does not divide the 4 ranks"):
        Mesh.of(0, 4, tensor=3)


def test_the_tasks_of_each_node_are_spelled_out():
    assert (tasks_per_node(STEP, 9), tasks_per_node(JOB, 9)) == ([2, 2, 2, 1], [9])


def test_slurms_times_and_array_ids():
    times = ["90", "1:30", "1:30:00", "2-12", "1-0:30", "1-00:00:01", "UNLIMITED"]
    assert list(map(parse_duration, times)) == [5400, 90, 5400, 216000, 88200, 86401, None]
    assert current_job_id(JOB | {"SLURM_ARRAY_JOB_ID": "5", "SLURM_ARRAY_TASK_ID": "2"}) == "5_2"


@pytest.mark.parametrize(
    ("env", "launcher", "usable", "expected"),
    [
        ({}, "anyrank", 64, 8),
        ({}, "anyrank", 2, 1),
        ({"OMP_NUM_THREADS": "1"}, "torchrun", 64, 8),
        ({"OMP_NUM_THREADS": "3"}, "torchrun", 64, 3),
        ({"SLURM_CPUS_PER_TASK": "6"}, "slurm", 6, 6),
        ({"SLURM_CPUS_PER_TASK": "12", "SLURM_STEP_TASKS_PER_NODE": "1(x2)"}, "slurm", 12, 3),
        ({"SLURM_CPUS_PER_TASK": "24"}, "torchrun", 24, 6),
    ],
)
def test_four_ranks_share_a_node_of_32_cores(env, launcher, usable, expected):
    assert choose_threads(env, launcher, 4, usable, 32) == expected
