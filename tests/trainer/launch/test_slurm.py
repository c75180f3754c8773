"""Against a real SLURM."""

import re
import shlex
import shutil
import signal
import subprocess

import pytest
from guarded import CLIENT, ROTATED, SECRET, digest, holding, received
from hypothesis import given
from hypothesis import strategies as st

from anyrank.general_util.distributed.topology import read_topology
from anyrank.trainer.runs.checkpoint import saved_steps
from anyrank.trainer.runs.stored_run import open_run
from tests.support import (
    ANYRANK,
    BIN,
    INTERRUPTED,
    ROOT,
    SMOOTH,
    TRAIN,
    TRIPWIRE,
    assert_agree,
    assert_identical,
    assert_three_finished_runs,
    extended,
    free_port,
    wait_for_step,
    wait_until,
)

pytestmark = pytest.mark.slow

SLURM = [*SMOOTH, "dist=slurm"]
LONG = [*SMOOTH, *TRIPWIRE, "trainer.max_epochs=8", "trainer.log_every=1", "trainer.threads=1"]


def only_run(tmp_path):
    (folder,) = (tmp_path / "outputs").iterdir()
    return folder


def sbatch(spawn, cluster, tmp_path, options, command, **env):
    (tmp_path / "job.sh").write_text(f"#!/bin/bash\n{shlex.join(map(str, command))}\n")
    submitted = spawn("sbatch", "--parsable", *options, "job.sh", **cluster.env, **env)
    return submitted.finish().strip()


def wait_for_default_folder(tmp_path):
    wait_until(lambda: list(tmp_path.glob("outputs/*/run.json")))
    wait_for_step(only_run(tmp_path), 2)
    return only_run(tmp_path)


@pytest.mark.parametrize("tasks", [extended(2), 3], ids=["even", "uneven"])
def test_srun_on_two_nodes(spawn, cluster, tmp_path, reference, tasks):
    spawn("srun", "-N2", f"-n{tasks}", *TRAIN, *SLURM, **cluster.env).finish()
    assert_agree(only_run(tmp_path), reference(), world_size=tasks)


@pytest.mark.extended
def test_srun_torchrun(spawn, cluster, tmp_path, reference):
    meeting = f"--nnodes=2 --master-addr=127.0.0.1 --master-port={free_port()}"
    agent = f'exec {BIN}/torchrun {meeting} --nproc-per-node=2 --node-rank=$SLURM_NODEID "$@"'
    spawn(
        "srun", "-N2", "bash", "-c", agent, "-", ROOT / "train.py", *SLURM, **cluster.env
    ).finish()
    assert_agree(only_run(tmp_path), reference(), world_size=4)


def test_a_batch_script_without_srun(spawn, cluster, tmp_path, reference):
    job = sbatch(spawn, cluster, tmp_path, ["-N2", "-n2"], [*TRAIN, *SLURM])
    assert cluster.wait_for_end(job) == "COMPLETED"
    assert_agree(only_run(tmp_path), reference(), world_size=2)


def test_doctor_in_an_salloc_shell(spawn, cluster):
    doctor = [*ANYRANK, "doctor", "dist=slurm", "trainer.device=cpu"]
    output = spawn("salloc", "-N1", "-n2", "--gpus-per-task=1", *doctor, **cluster.env).finish()
    assert sorted(re.findall(r"SLURM_PROCID=(\d)", output)) == ["0", "1"]
    assert output.count("CUDA_VISIBLE_DEVICES=0,1") == 2  # NCCL needs to see the peer's GPU.
    assert "sum to 1. OK" in output


def test_submitting_follows_the_job_to_its_result(spawn, cluster, tmp_path, reference):
    request = ["dist.nnodes=2", "dist.gpus=1", "dist.setup=['echo set-up has run']"]
    output = spawn(*TRAIN, *SLURM, *request, **cluster.env).finish()
    assert "2 node(s), 1 task(s) per node, 1 GPU(s) per node, 60 minutes" in output
    for expected in ("set-up has run", "Finished at step 5", "COMPLETED"):
        assert expected in output
    assert_agree(only_run(tmp_path), reference(), world_size=2)


def test_a_submitted_job_that_fails_gives_its_error_and_status(spawn, cluster, tmp_path):
    command = [*TRAIN, *SLURM, *TRIPWIRE, "dist.nproc=2"]
    output = spawn(*command, TRIP="1 2 SIGKILL", **cluster.env).finish(1)
    assert "error: rank 1 on " in output
    assert "rank 1 on " in open_run(only_run(tmp_path)).record["error"]


def test_a_dry_run_prints_a_script_that_slurm_accepts(spawn, cluster, tmp_path):
    request = ["dist.dry_run=true", "dist.time='1:30:00'", "dist.sbatch={comment:hello}"]
    script = spawn(*TRAIN, "dist=slurm", *request, **cluster.env).finish()
    for option in ("--time=90", "--gpus-per-node=1", "--nodes=1", "--comment=hello"):
        assert f"#SBATCH {option}\n" in script
    assert not list(tmp_path.iterdir())
    (tmp_path / "job.sh").write_text(script)
    cluster.ask("sbatch", "--test-only", tmp_path / "job.sh")


def test_a_held_job_runs_the_printed_script_on_the_code_of_its_submission(
    spawn, cluster, tmp_path, reference
):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/beside.txt").write_text("10")
    (tmp_path / "relative.txt").write_text("1")
    (tmp_path / "mine/net.py").write_text(
        "import pathlib, zoo\n"
        "files = pathlib.Path('relative.txt'), pathlib.Path(__file__).with_name('beside.txt')\n"
        "def model(): return zoo.Smooth(*(int(file.read_text()) for file in files))\n"
    )
    name, comment = "it's 9% $(touch oops) #1", r"a\b #c $(touch oops)"
    command = [*TRAIN, *SLURM, "model._target_=mine.net.model", f'run_dir="{name}"']
    command.append(f"dist.sbatch={{hold:true,comment:'{comment}'}}")
    printed = spawn(
        "sh", "-c", '"$@" 2>/dev/null', "-", *command, "dist.dry_run=true", **cluster.env
    )
    script = printed.finish()
    follower = spawn(*command, **cluster.env)
    job = wait_until(lambda: re.search(r"Job (\d+): PENDING", follower.output))[1]
    assert cluster.ask("scontrol", "write", "batch_script", job, "-") == script.strip()
    assert cluster.ask("squeue", "-h", "-o", "%k") == comment
    assert "wckey" not in script
    (tmp_path / "mine/net.py").write_text("this is no Python\n")
    cluster.ask("scontrol", "release", job)
    assert "Finished at step 5" in follower.finish()
    assert_agree(tmp_path / name, reference(), world_size=1)
    assert not list(tmp_path.rglob("oops"))


# The real programs behind a stand-in for slurmdbd: only --clusters=far reaches the jobs.
ELSEWHERE = """#!/bin/bash
echo {name} >> {calls}
case "$*" in *--clusters=far*) far=1;; esac
set -- "${{@/--clusters=far/-v}}"
case {name}$far in
  sbatch) id=$(grep -v clusters=far "$1" | {real} --parsable) && echo "job $id on cluster far";;
  squeue1|sinfo1) echo "CLUSTER: far"; {real} "${{@/#-v/--noheader}}";;
  scontrol1|scancel1|sinfo) {real} "$@";;
  *) echo "Invalid job id specified" >&2; exit 1;;
esac
"""


@pytest.mark.extended
def test_jobs_on_another_cluster_are_followed_together(spawn, cluster, tmp_path):
    calls = tmp_path / "calls"
    (tmp_path / "bin").mkdir()
    for name in ("sbatch", "scancel", "scontrol", "sinfo", "squeue"):
        script = ELSEWHERE.format(name=name, calls=calls, real=shutil.which(name))
        (tmp_path / "bin" / name).write_text(script)
        (tmp_path / "bin" / name).chmod(0o755)
    env = {**cluster.env, "PATH": f"{tmp_path / 'bin'}:/usr/bin:/bin"}
    sweep = [
        *TRAIN,
        "-m",
        *SLURM,
        "seed=0,1,2",
        "dist.sbatch={hold:true,clusters:far}",
        "run_dir=s",
    ]
    follower = spawn(*sweep, **env)
    wait_until(lambda: follower.output.count(": PENDING") == 3)
    follower.popen.send_signal(signal.SIGINT)
    cancel = re.search("Cancel with: (.*)", follower.finish(INTERRUPTED))[1]
    assert "scontrol" not in calls.read_text()
    calls.unlink()
    follower = spawn(*sweep, **env)
    wait_until(lambda: follower.output.count(": PENDING") == 3)
    assert follower.output.count("already pending") == 3
    assert calls.read_text().split().count("squeue") < 3
    subprocess.run(cancel, shell=True, env=env, check=True, timeout=30)
    assert follower.finish(1).count(": CANCELLED") == 3


def test_ctrl_c_leaves_the_job_running_and_it_is_not_submitted_twice(spawn, cluster):
    command = [*TRAIN, *SLURM, "dist.sbatch={hold:true}", "run_dir=run"]
    follower = spawn(*command, **cluster.env)
    job = wait_until(lambda: re.search(r"Job (\d+): PENDING", follower.output))[1]
    follower.popen.send_signal(signal.SIGINT)
    assert f"scancel {job}" in follower.finish(INTERRUPTED, seconds=20)
    assert "already pending" in spawn(*command, "dist.wait=false", **cluster.env).finish()
    refusal = spawn(*command, "seed=3", "trainer.max_epochs=6", **cluster.env).finish(2)
    for expected in ("seed: 0 -> 3", "trainer.max_epochs: ", f"scancel {job}"):
        assert expected in refusal
    assert cluster.ask("squeue", "-h", "-o", "%i %T") == f"{job} PENDING"


def test_following_ends_when_the_job_is_cancelled_in_the_queue(spawn, cluster):
    follower = spawn(*TRAIN, *SLURM, "dist.sbatch={hold:true}", **cluster.env)
    cluster.ask("scancel", wait_until(lambda: re.search(r"Job (\d+)", follower.output))[1])
    assert "CANCELLED" in follower.finish(1, seconds=30)


@pytest.mark.parametrize(
    ("request_", "message"),
    [("dist.partition=urgnt", "Did you mean urgent?"), ("dist.gpus=9", "SLURM refused the job")],
)
def test_an_impossible_request_is_explained(spawn, cluster, request_, message):
    assert message in spawn(*TRAIN, *SLURM, request_, **cluster.env).finish(2)


def test_a_sweep_that_is_refused_half_way_names_the_jobs_that_it_leaves(spawn, cluster):
    sweep = [*TRAIN, "-m", *SLURM, "dist.sbatch={hold:true},{nonsense:1}"]
    output = spawn(*sweep, **cluster.env).finish(2)
    assert f"scancel {cluster.ask('squeue', '-h', '-o', '%i')}\n" in output


def test_a_configured_cluster_that_does_not_answer_is_an_error(spawn, cluster, tmp_path):
    lines = ["ClusterName=down", "SlurmctldHost=localhost", f"SlurmctldPort={free_port()}"]
    (tmp_path / "slurm.conf").write_text("\n".join([*lines, "MessageTimeout=1\n"]))
    output = spawn(*TRAIN, *SLURM, SLURM_CONF=tmp_path / "slurm.conf").finish(1)
    assert "does not answer" in output
    assert not (tmp_path / "outputs").exists()


@pytest.mark.parametrize("how", ["submission", extended("srun"), extended("hydra_submitit")])
def test_a_sweep_runs_each_job_once(spawn, cluster, tmp_path, how):
    sweep = [*TRAIN, "-m", *SMOOTH, "seed=0,1,2"]
    command = {
        "srun": ["srun", "-N2", *sweep, "dist=slurm"],
        "submission": [*sweep, "dist=slurm"],
        "hydra_submitit": [
            *sweep,
            "hydra/launcher=submitit_slurm",
            "hydra.launcher.tasks_per_node=2",
        ],
    }
    output = spawn(*command[how], **cluster.env).finish()
    assert_three_finished_runs(only_run(tmp_path), world_size=1 if how == "submission" else 2)
    if how == "submission":
        assert output.rindex("Submitted job") < output.index("Finished at")


@pytest.mark.parametrize(
    "how", [pytest.param("requeue", marks=[pytest.mark.cold, pytest.mark.extended]), "preemption"]
)
def test_a_batch_job_that_slurm_requeues_finishes_in_its_folder(
    spawn, cluster, tmp_path, reference, how
):
    (tmp_path / "mine.py").write_text("from zoo import Smooth\n")
    command = [*TRAIN, *LONG, "dist=slurm", "model._target_=mine.Smooth"]
    job = sbatch(spawn, cluster, tmp_path, ["-n1"], command, STEP_S=0.04)
    folder = wait_for_default_folder(tmp_path)
    (tmp_path / "mine.py").write_text("this is no Python\n")
    if how == "requeue":
        cluster.ask("scontrol", "requeue", job)
    else:
        spawn("srun", "-p", "urgent", "-N2", "--exclusive", "true", **cluster.env).finish()
    wait_until(lambda: open_run(folder).status != "running")
    assert open_run(folder).status == "interrupted"
    assert cluster.wait_for_end(job) == "COMPLETED"
    assert only_run(tmp_path) == folder
    assert open_run(folder).record["attempts"][1]["start_step"] >= 2
    assert_identical(folder, reference(*LONG))


def test_a_submitted_job_requeues_itself_before_its_time_limit(spawn, cluster, tmp_path, reference):
    # Training takes 24 s, and each start has 20 s.
    limit = ["dist=slurm", "dist.time=1", "dist.stop_margin_s=40"]
    # Each start needs its secrets, although the job exports few variables.
    setup = f"export API_KEY={ROTATED}; printf %s $API_KEY | sha256sum > setup.txt"
    exported = ",".join([*cluster.env, "STEP_S", "TEST_MARK"])
    secrets = [*CLIENT, f"dist.setup=['{setup}']", f"dist.sbatch={{export:'{exported}'}}"]
    output = spawn(*TRAIN, *LONG, *limit, *secrets, STEP_S=24 / 104, **cluster.env).finish()
    assert received(tmp_path) == {("0", digest(SECRET))}
    assert (tmp_path / "setup.txt").read_text().startswith(digest(ROTATED))
    assert holding(SECRET, tmp_path) == holding(ROTATED, tmp_path) == []
    assert "Interrupted by SLURM's time limit" in output
    attempts = open_run(only_run(tmp_path)).record["attempts"]
    assert len(attempts) > 1
    assert len({attempt["slurm_job"] for attempt in attempts}) == 1
    assert_identical(only_run(tmp_path), reference(*LONG))


@pytest.mark.extended
def test_a_job_of_hydras_own_launcher_requeues_itself(spawn, cluster, tmp_path, reference):
    sweep = [*TRAIN, "-m", *LONG, "hydra/launcher=submitit_slurm", "run_dir=sweep"]
    spawn(*sweep, *CLIENT, TRIP="0 70 SIGUSR2", **cluster.env).finish()
    assert received(tmp_path) == {("0", digest(SECRET))}  # Also: in the working directory.
    assert holding(SECRET, tmp_path) == []
    (record,) = (tmp_path / "sweep").glob("*/run.json")
    attempts = open_run(record.parent).record["attempts"]
    assert len(attempts) > 1
    assert len({attempt["slurm_job"] for attempt in attempts}) == 1
    assert_identical(record.parent, reference(*LONG))


@pytest.mark.extended
def test_requeues_are_bounded(spawn, cluster, tmp_path):
    command = ["srun", *TRAIN, *LONG, "dist.max_requeues=1"]
    job = sbatch(spawn, cluster, tmp_path, ["-n1"], command, TRIP="0 2 SIGUSR1")
    assert cluster.wait_for_end(job) == "FAILED"
    run = open_run(only_run(tmp_path))
    assert (run.status, run.record["step"], len(run.record["attempts"])) == ("interrupted", 2, 2)


@pytest.mark.parametrize("how", ["sbatch", "submission"])
def test_a_cancelled_job_saves_and_never_runs_again(spawn, cluster, tmp_path, how):
    command = [*TRAIN, *LONG, "dist=slurm", "trainer.max_epochs=1000"]
    if how == "sbatch":
        job = sbatch(spawn, cluster, tmp_path, ["-N2", "-n2"], command)
    else:
        output = spawn(*command, "dist.wait=false", **cluster.env).finish()
        job = re.search(r"Submitted job (\d+)", output)[1]
    folder = wait_for_default_folder(tmp_path)
    cluster.ask("scancel", job)
    assert cluster.wait_for_end(job) == "CANCELLED"
    run = open_run(folder)
    assert (run.status, run.record["step"]) == ("interrupted", saved_steps(folder)[-1])
    assert "Restarts=0" in cluster.ask("scontrol", "show", "job", job)


@st.composite
def host_lists(draw):
    def bracket():
        parts = []
        for _ in range(draw(st.integers(1, 3))):
            first, width = draw(st.integers(0, 120)), draw(st.integers(1, 4))
            last = draw(st.sampled_from(["", f"-{first + draw(st.integers(0, 2)):0{width}}"]))
            parts.append(f"{first:0{width}}{last}")
        return f"[{','.join(parts)}]"

    def item():
        names = st.sampled_from(["n", "gpu-a", "_blade", "r.x"])
        groups = [draw(names) + bracket() for _ in range(draw(st.integers(0, 3)))]
        return "".join(groups) or draw(st.sampled_from(["login", "node07", "10.0.0.1"]))

    return ",".join(item() for _ in range(draw(st.integers(1, 3))))


def test_the_ranks_meet_at_the_host_that_scontrol_lists_first(cluster):
    step = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_TASKS_PER_NODE": "1(x2)"}
    step |= {"SLURM_PROCID": "0", "SLURM_LOCALID": "0"}

    @given(host_lists())
    def check(text):
        first = cluster.ask("scontrol", "show", "hostnames", text).split()[0]
        assert read_topology(step | {"SLURM_STEP_NODELIST": text}).master_addr == first

    check()
