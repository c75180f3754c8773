"""Runs that outlive their machine. `file://` stands in wherever the server makes no difference."""

# ruff: noqa: F811 (the fixture `store` is imported)
import csv
import json
import os
import random
import re
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import anyrank
from anyrank.general_util.errors import UserError
from anyrank.trainer.launch.mirror import Uploader
from anyrank.trainer.runs import bucket as buckets
from anyrank.trainer.runs.checkpoint import checkpoint_path, open_checkpoint, saved_steps
from anyrank.trainer.runs.lease import Lease
from anyrank.trainer.runs.run_folder import read_history
from anyrank.trainer.runs.stored_run import open_run
from tests.object_store import SECRET, store  # noqa: F401 (a fixture)
from tests.support import (
    ANYRANK,
    INTERRUPTED,
    SMOOTH,
    TRAIN,
    assert_agree,
    assert_identical,
    extended,
    run_command,
    snapshot,
    torchrun,
    wait_until,
    weights_of,
)

pytestmark = pytest.mark.slow
RUN = [
    *SMOOTH,
    *["trainer.max_epochs=3", "trainer.log_every=1", "trainer.checkpoint_every=1"],
    *["trainer.keep_checkpoints=2", "data.val_fraction=0.2", "optimized_metric=val/loss"],
    *["trainer.threads=1", "+callbacks.pace._target_=bucket_code.Paced", "imports=[bucket_code]"],
]
STEPS = 12


@pytest.fixture(autouse=True)
def _own_machine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """An unbroken run, and its copy in a bucket on the disk."""
    root = tmp_path_factory.mktemp("finished")
    (root / "project").mkdir()
    (root / "project/helper.py").touch()
    with chdir(root / "project"):
        anyrank.train([*RUN, f"run_dir={root}/run", f"remote=file://{root}/bucket"])
    return SimpleNamespace(run=root / "run", bucket=root / "bucket")


@pytest.fixture
def copied(finished, tmp_path):
    shutil.copytree(finished.bucket, tmp_path / "bucket")
    return f"file://{tmp_path}/bucket"


def newest_in(fs, url):
    names = (re.search(r"step-(\d+)/manifest.json", name) for name in fs.find(url))
    return max((int(name[1]) for name in names if name), default=0)


def wait_for_line(process, folder, step):
    def is_there():
        assert process.popen.poll() is None or read_history(Path(folder)), process.output
        return any(line["step"] >= step for line in read_history(Path(folder)))

    wait_until(is_there, 300)


def fetched():
    return {path.name for path in Path("cache/anyrank/fetched").rglob("*.safetensors")}


def killed_and_finished(spawn, store, folder, moments, launchers):
    """Kills the whole machine at a random moment of each attempt but the last."""
    url = store.new_url()
    command, step = [*RUN, f"run_dir={folder}", f"remote={url}"], 0
    for number, launcher in enumerate(launchers, 1):
        state = folder.with_name(f"{folder.name}-{number}")
        env = {"LEASE_S": 6, "XDG_STATE_HOME": state}
        attempt = spawn(*launcher(command), STEP_S=0.6 * (number < len(launchers)), **env)
        if number == len(launchers):
            output = attempt.finish(seconds=900)
            assert not step or f"from step {step}." in output or "already finished" in output
            break
        target = step + moments.randint(0, 5)
        wait_for_line(attempt, folder, min(step + 1, STEPS))
        wait_until(lambda t=target: newest_in(store.fs, url) >= min(t, STEPS), 300, pause=0.2)
        time.sleep(moments.uniform(0, 0.6))
        attempt.kill()
        shutil.rmtree(folder)
        time.sleep(0.3)  # The server may still be storing what it has received.
        step = newest_in(store.fs, url)
    shutil.rmtree(folder)
    store.fs.get(url, str(folder), recursive=True)
    return folder


def alone(overrides):
    return [*TRAIN, *overrides]


def two_ranks(overrides):
    return [*TRAIN, *overrides, "dist.nproc=2"]


def under_torchrun(overrides):
    return [*torchrun("--nproc-per-node=2"), TRAIN[1], *overrides]


def test_a_killed_run_goes_on_from_the_bucket_to_the_same_bits(spawn, store, finished, tmp_path):
    folder = killed_and_finished(spawn, store, tmp_path / "run", random.Random(5), [alone] * 2)
    assert_identical(folder, finished.run)
    assert not any(SECRET.encode() in content for _, content in snapshot(folder).values())
    assert not (folder / ".mirror").exists()


@pytest.mark.extended
@pytest.mark.timeout(3000)
def test_thirty_kills_at_random_moments_change_no_result(spawn, store, finished, tmp_path):
    others = {0: [alone, two_ranks], 1: [two_ranks, alone], 2: [under_torchrun, alone, two_ranks]}

    def trial(number):
        launchers, folder = others.get(number % 15, [alone] * 2), tmp_path / f"trial{number}"
        killed_and_finished(spawn, store, folder, random.Random(number), launchers)
        attempts = open_run(folder).stored.attempts
        if all(attempt["world_size"] == 1 for attempt in attempts):
            assert_identical(folder, finished.run)
        assert_agree(folder, finished.run, world_size=attempts[-1]["world_size"])
        return [(attempt["start_step"], attempt["world_size"]) for attempt in attempts]

    with ThreadPoolExecutor(5) as pool:
        print(*pool.map(trial, range(30)), sep="\n")


def test_after_any_write_the_bucket_holds_a_run_that_can_go_on(tmp_path, monkeypatch):
    """The uploads are made at every third step, while the run removes its old checkpoints."""
    there, seen = tmp_path / "bucket", set()

    def check():
        if steps := [
            s for s in saved_steps(there) if (checkpoint_path(there, s) / "manifest.json").exists()
        ]:
            run, newest = (
                open_run(there),
                [open_checkpoint(checkpoint_path(there, s)) for s in steps][-1],
            )
            assert not run.is_recovered
            assert (run.stored.checkpoint_step or 0) <= steps[-1]
            assert newest.progress["best_step"] in (None, *steps)
            assert (there / "metrics.jsonl").stat().st_size >= newest.progress["metrics_bytes"]
            assert run.status != "finished" or run.is_intact("model.safetensors")
            assert steps[-1] >= max(seen, default=0)
            seen.add(steps[-1])

    class Checked(buckets.Bucket):
        def upload(self, path, *rest):
            shutil.rmtree(tmp_path / "run/checkpoints/step-000000002", ignore_errors=True)
            super().upload(path, *rest)
            check()

        def remove(self, path):
            super().remove(path)
            check()

    def upload():
        checked = Checked(f"file://{there}", tmp_path / "run", tmp_path / "run/.mirror")
        assert not Uploader(checked, SimpleNamespace(check=lambda: None), False).upload(True)

    monkeypatch.setattr("anyrank.trainer.launch.mirror.TRANSFERS", 1)
    monkeypatch.setattr("bucket_code.Paced.after_step", lambda _, run: run.step % 3 or upload())
    anyrank.train([*RUN, "run_dir=run"])
    upload()
    assert seen >= {2, 5, 8, 11, 12}
    assert set(saved_steps(there)) <= set(saved_steps(tmp_path / "run"))
    before = snapshot(there)
    upload()
    assert snapshot(there) == before


@pytest.mark.parametrize("launcher", [two_ranks, extended(alone), extended(under_torchrun)])
def test_after_a_signal_the_checkpoint_is_in_the_bucket(spawn, finished, tmp_path, launcher):
    """The same command needs no run_dir, and no trust on the new machine."""
    command = [*RUN, f"remote=file://{tmp_path}/bucket"]
    first = spawn(*launcher(command), HOLD_AT=3, XDG_STATE_HOME=tmp_path / "other")
    wait_for_line(first, wait_until(lambda: next(Path("outputs").glob("bucket_*"), None)), 3)
    for process in first.family():
        process.send_signal(signal.SIGTERM)
    Path("go").touch()
    first.finish("failure" if launcher is under_torchrun else INTERRUPTED)
    stopped = open_run(tmp_path / "bucket")
    assert (stopped.status, saved_steps(stopped.path)[-1]) == ("interrupted", stopped.stored.step)
    shutil.rmtree("outputs")
    run = anyrank.train(command)
    assert run.record["attempts"][-1]["start_step"] == stopped.stored.step
    assert_agree(tmp_path / "bucket", finished.run, world_size=1)


def test_a_second_live_run_is_refused_and_a_killed_one_frees_its_lease(spawn, store):
    command = [*RUN, f"remote={store.new_url()}"]
    first = spawn(*alone(command), "run_dir=first", HOLD_AT=3, LEASE_S=6)
    wait_for_line(first, "first", 3)
    with pytest.raises(UserError, match="another run is using s3://lab/runs/"):
        anyrank.train([*command, "run_dir=second"])
    assert not Path("second").exists()
    os.kill(first.popen.pid, signal.SIGKILL)
    wait_until(lambda: not first.family())
    assert store.fs.cat_file(f"{command[-1].partition('=')[2]}/.lease/1") == b"free"


@pytest.mark.extended
def test_of_runs_that_start_at_once_one_gets_the_lease(store, tmp_path):
    url, holders = store.new_url(), []

    def contend(number):
        lease = Lease(buckets.Bucket(url, tmp_path, tmp_path), 3, lambda: False)
        try:
            with lease.held():
                holders.append(number)
                wait_until(lambda: len(holders) == 6, 30)
            return True
        except UserError:
            holders.append(number)
            return False

    with ThreadPoolExecutor(6) as pool:
        assert sum(pool.map(contend, range(6))) == 1


def test_a_write_that_breaks_off_leaves_the_earlier_file(store, tmp_path, monkeypatch):
    def break_off(_source, place):
        store.fs.pipe_file(place, b"")
        raise ConnectionError

    bucket, path = buckets.Bucket(store.new_url(), tmp_path, tmp_path), tmp_path / "metrics.jsonl"
    path.write_text("whole")
    bucket.upload(path, path, [])
    monkeypatch.setattr(bucket.fs, "put_file", break_off)
    with pytest.raises(ConnectionError):
        bucket.upload(path, path, [])
    assert store.fs.cat_file(bucket.place_of(path)) == b"whole"


def test_a_store_that_ignores_conditional_writes_is_refused(store, tmp_path, monkeypatch):
    careless = buckets.Bucket(store.new_url(), tmp_path, tmp_path)
    write = careless.fs.pipe_file
    monkeypatch.setattr(careless.fs, "pipe_file", lambda place, text, **_: write(place, text))
    with pytest.raises(UserError, match="ignores conditional"), Lease(careless, 3, bool).held():
        pass


def unplug(folder):
    """A file in the folder's place fails every read and write."""
    folder.rename(folder.with_name("away"))
    folder.touch()


def plug_in(folder):
    folder.unlink()
    folder.with_name("away").rename(folder)


def test_an_outage_does_not_stop_training_and_shows_in_the_status(spawn, finished, tmp_path):
    command = [*RUN, "run_dir=run", f"remote=file://{tmp_path}/disk/bucket"]
    first = spawn(*alone(command), HOLD_AT=3, LEASE_S=2, PATIENCE_S=1)
    wait_until(lambda: list(Path().glob("disk/bucket/checkpoints/*/manifest.json")))
    unplug(tmp_path / "disk")
    Path("go").touch()
    assert "has not caught up" in first.finish(1)
    assert open_run(tmp_path / "run").status == "finished"
    plug_in(tmp_path / "disk")
    assert "already finished" in spawn(*alone(command), LEASE_S=2).finish()
    assert_identical(tmp_path / "disk/bucket", finished.run)


@pytest.mark.extended
def test_nothing_is_lost_while_the_server_is_stopped_for_a_minute(spawn, store, finished, tmp_path):
    url = store.new_url()
    run = spawn(*alone(RUN), "run_dir=run", f"remote={url}", STEP_S=8)
    wait_until(lambda: newest_in(store.fs, url))
    store.stop()
    time.sleep(60)
    assert saved_steps(tmp_path / "run")[-1] >= 7
    store.start()
    output = run.finish()
    print(output)
    assert "cannot upload" in output
    store.fs.get(url, "copy", recursive=True)
    assert_identical("copy", finished.run)


def test_a_run_that_has_lost_its_lease_writes_no_more(spawn, finished, tmp_path):
    command = [*RUN, f"remote=file://{tmp_path}/bucket"]
    first = spawn(*alone(command), "run_dir=first", HOLD_AT=3, LEASE_S=2)
    wait_until(lambda: list(Path().glob("bucket/checkpoints/*/manifest.json")))
    for process in (frozen := first.family()):
        process.suspend()
    assert "Resuming from step" in spawn(*alone(command), "run_dir=second", LEASE_S=2).finish()
    before = snapshot("bucket/checkpoints"), Path("bucket/run.json").read_bytes()
    Path("go").touch()
    for process in frozen:
        process.resume()
    assert "another run has taken over" in first.finish(1)
    assert (snapshot("bucket/checkpoints"), Path("bucket/run.json").read_bytes()) == before
    assert "already finished" in spawn(*alone(command), "run_dir=first").finish()
    assert_identical("first", finished.run)


@pytest.mark.parametrize(
    ("variables", "place"),
    [({}, "no-such-bucket/run"), ({"AWS_SECRET_ACCESS_KEY": "wr0ng-s3cr3t"}, "lab/run")],
)
def test_a_bucket_that_cannot_be_written_is_refused_at_once(spawn, store, variables, place):
    if not variables:  # The server makes a bucket for whoever may.
        Path("disk").touch()
    remote = f"s3://{place}" if variables else f"file://{Path.cwd()}/disk/{place}"
    output = spawn(*alone(RUN), "run_dir=run", f"remote={remote}", **variables).finish(2)
    assert f"cannot mirror to {remote}" in output
    assert "s3cr3t" not in output
    assert not Path("run").exists()


def test_a_prefix_of_something_else_is_never_written(copied, tmp_path, train):
    Path("photos").mkdir()
    Path("photos/cat.png").touch()
    before = snapshot("bucket"), snapshot("photos")
    for overrides, cause in [
        ([f"remote={copied}", "seed=1"], r"bucket holds another experiment.*\n  seed: 0 -> 1"),
        ([f"remote=file://{tmp_path}/photos"], r"photos holds cat\.png"),
        ([f"remote={copied}/inner"], "lies in a sweep or a run"),
    ]:
        with pytest.raises(UserError, match=cause):
            train(*RUN, *overrides)
    assert (snapshot("bucket"), snapshot("photos")) == before


def test_two_runs_of_one_experiment_never_replace_each_other(copied, train):
    other = train(*RUN, "trainer.max_epochs=4").path
    before = snapshot("bucket/checkpoints"), snapshot(other / "checkpoints")
    with pytest.raises(UserError, match="holds another run than the one in"):
        train(*RUN, "trainer.max_epochs=4", f"run_dir={other}", f"remote={copied}")
    assert (snapshot("bucket/checkpoints"), snapshot(other / "checkpoints")) == before


def test_a_folder_that_is_overtaken_keeps_no_checkpoint_of_its_own_history(copied, finished, train):
    for name in ("short", "long"):
        shutil.copytree(finished.run, name)
    train(*RUN, "run_dir=short", "trainer.max_epochs=4")
    train(*RUN, "run_dir=long", "trainer.max_epochs=5", f"remote={copied}")
    assert 16 in saved_steps(Path("short"))
    train(*RUN, "run_dir=short", "trainer.max_epochs=5", f"remote={copied}")
    assert {20} <= {*saved_steps(Path("short"))} <= {*saved_steps(Path("long"))}


def test_a_bucket_that_is_overtaken_keeps_no_checkpoint_of_the_other_history(
    copied, finished, train
):
    job = [*RUN, "trainer.keep_checkpoints=9"]
    for name in ("short", "long"):
        shutil.copytree(finished.run, name)
    train(*job, "run_dir=short", "trainer.max_epochs=4", f"remote={copied}")
    train(*job, "run_dir=long", "trainer.max_epochs=5")
    assert 16 in {*saved_steps(Path("bucket"))} & {*saved_steps(Path("long"))}
    train(*job, "run_dir=long", "trainer.max_epochs=5", f"remote={copied}")
    assert 20 in saved_steps(Path("bucket"))
    for manifest in Path("bucket").glob("checkpoints/*/manifest.json"):
        assert manifest.read_bytes() == Path("long", *manifest.parts[1:]).read_bytes()


def test_only_a_run_that_has_ended_says_that_it_is_uploaded(copied, train, capfd):
    with pytest.raises(UserError, match="no_such"):
        train(*RUN, f"remote={copied}", "trainer.max_epochs=4", "optimized_metric=val/no_such")
    assert "Uploaded to" not in capfd.readouterr().out
    train(*RUN, f"remote={copied}")
    assert f"Uploaded to {copied}" in capfd.readouterr().out


def test_a_folder_is_not_mirrored_into_itself(train, tmp_path):
    with pytest.raises(UserError, match="lies in the folder"):
        train(*RUN, "run_dir=run", f"remote=file://{tmp_path}/run/copy")


def test_a_damaged_checkpoint_in_the_bucket_is_passed_over(copied, finished, train):
    record = json.loads(Path("bucket/run.json").read_text())
    Path("bucket/run.json").write_text(json.dumps(record | {"status": "running"}))
    earlier = checkpoint_path(finished.run, STEPS - 1)
    shutil.copytree(earlier, checkpoint_path(Path("bucket"), STEPS - 1), dirs_exist_ok=True)
    next(checkpoint_path(Path("bucket"), STEPS).glob("tensors*")).write_bytes(b"torn")
    assert train(*RUN, f"remote={copied}").record["attempts"][-1]["start_step"] == STEPS - 1
    assert_identical("bucket", finished.run)
    open_checkpoint(checkpoint_path(Path("bucket"), STEPS))


def test_frozen_weights_are_in_the_bucket_once_and_the_run_can_be_extended(train, tmp_path):
    job = [*RUN, "freeze=[6.*]", "scheduler=constant", f"remote=file://{tmp_path}/bucket"]
    first = train(*job, "trainer.max_epochs=1")
    assert sum(path.stat().st_size for path in Path().glob("bucket/checkpoints/frozen/*")) < 500
    last = anyrank.load_model(f"file://{tmp_path}/bucket", "last")
    assert last[6].weight.equal(weights_of(first.path)["6.weight"])
    train(*job)
    assert_identical("bucket", train(*job, "remote=null").path)


@pytest.mark.extended
def test_a_job_in_slurms_queue_mirrors_its_run(spawn, cluster, copied):
    job = [*RUN, "run_dir=run", f"remote={copied}", "dist=slurm", "dist.nproc=2"]
    spawn(*alone(job), "trainer.max_epochs=4", **cluster.env).finish()
    attempts = open_run(Path("bucket")).stored.attempts
    assert [(each["start_step"], each["world_size"]) for each in attempts] == [(0, 1), (STEPS, 2)]
    assert open_run(Path("bucket")).status == "finished"


def test_resume_takes_a_url_and_needs_trust_on_a_new_machine(copied, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    with pytest.raises(UserError, match=r"(?s)Python files in code-.*--trust"):
        run_command("resume", copied, "trainer.max_epochs=4", "--code=run")
    assert run_command("resume", copied, "trainer.max_epochs=4", "--trust") == 0
    assert (open_run(Path("bucket")).status, saved_steps(Path("bucket"))[-1]) == ("finished", 16)


@pytest.mark.parametrize("lost", ["", "config.yaml", "model.safetensors"])
def test_an_error_names_a_runs_url_and_not_its_copy(copied, tmp_path, lost):
    if lost:
        Path("bucket", lost).unlink()
    with pytest.raises(UserError, match=re.escape(copied)) as caught:
        anyrank.load_model(copied, "final" if lost else "ema")
    assert str(tmp_path / "cache") not in str(caught.value)


def test_a_strangers_run_is_not_uploaded_to_where_it_says(train, monkeypatch, tmp_path):
    run = train("model=linear", "data.train_size=9", "trainer.max_epochs=1", "trainer.plot=false")
    config = run.path / "config.yaml"
    config.write_text(config.read_text().replace("remote: null", f"remote: file://{tmp_path}/x"))
    with pytest.raises(UserError, match="would be uploaded to"):
        run_command("resume", run.path)
    assert run_command("resume", run.path, "remote=null") == 0
    assert not Path("x").exists()


def test_commands_take_a_url_and_fetch_only_what_they_need(store, finished, capsys):
    store.fs.put(str(finished.bucket), url := store.new_url(), recursive=True)
    assert run_command("status", url) == run_command("report", url, "--output", "report") == 0
    assert "finished" in capsys.readouterr().out
    assert fetched() == set()
    assert anyrank.load_run(url).evaluate() == open_run(finished.run).metrics
    assert run_command("predict", url, "test", "--output", "p.csv") == 0
    assert run_command("export", url, "--format", "state_dict", "--output", "w.pt") == 0
    assert fetched() == {"model.safetensors", "trained-samples.safetensors"}
    assert run_command("evaluate", url, "--weights", "best") == 0
    assert len(list(Path("cache").rglob("manifest.json"))) == 1


@pytest.mark.parametrize("part", ["", "/model.safetensors", "/checkpoints/step-000000012"])
def test_init_from_takes_a_url_and_knows_what_that_run_trained_on(copied, finished, train, part):
    still = [*SMOOTH, "optimizer.lr=0", "optimizer.weight_decay=0", "trainer.max_steps=1"]
    run = train(*still, f"init_from={copied}{part}")
    assert weights_of(run.path)["6.weight"].equal(weights_of(finished.run)["6.weight"])
    assert "trained-samples.safetensors" in fetched()


def test_a_table_may_be_a_url_and_may_not_change(store, train):
    def publish(rows):
        lines = "".join(f"{n * 37 % 101},{n % 7},{n % 2}\n" for n in range(rows))
        store.fs.pipe_file(url, f"a,b,y\n{lines}".encode())

    url = f"{store.new_url()}/rows.csv"
    publish(60)
    table = ["data=table", f"data.path={url}", "data.target=y", "model=linear", "run_dir=run"]
    run = train(*table, "trainer.max_epochs=1", "trainer.plot=false")
    assert run.config["data"]["path"] == url
    assert run_command("predict", "run", url, "--output", "p.csv") == 0
    assert len(list(csv.DictReader(Path("p.csv").read_text().splitlines()))) == 60
    publish(61)
    with pytest.raises(UserError, match="data has changed"):
        train(*table, "trainer.max_epochs=2", "trainer.plot=false")


def test_what_is_fetched_stays_inside_the_cache(copied, tmp_path, monkeypatch):
    listing = buckets.Bucket(copied, tmp_path, tmp_path).fs.find
    stray = {f"{tmp_path}/bucket/../stray": {"size": 1, "mtime": 1}}
    find = "fsspec.implementations.local.LocalFileSystem.find"
    monkeypatch.setattr(find, lambda _, *given, **more: listing(*given, **more) | stray)
    Path("stray").write_text("x")
    assert (buckets.fetch(copied) / "run.json").exists()
    assert not list(Path("cache").rglob("stray"))


@pytest.mark.parametrize("key", ["remote", "init_from"])
@pytest.mark.parametrize("url", ["file://me:hunter22@/x", "file:///x?sig=a1b2hunter22c3d4e5f6"])
def test_a_url_with_a_secret_is_refused_unseen(train, key, url):
    with pytest.raises(UserError, match="password") as caught:
        train(*SMOOTH, f"{key}='{url}'")
    assert "hunter22" not in str(caught.value)
    assert not any(b"hunter22" in content for _, content in snapshot(".").values())


def test_a_sweep_goes_on_from_its_bucket_with_its_decisions(spawn, tmp_path):
    sweep = [*RUN, "-m", "optimizer.lr=0.001,0.1,0.01", "sweep.halving=3", "sweep.finalists=1"]
    command = [*TRAIN, *sweep, f"remote=file://{tmp_path}/bucket"]
    first = spawn(*command, "run_dir=first", HOLD_AT=STEPS - 1)
    last = f"bucket/*/checkpoints/step-{STEPS - 2:09d}/manifest.json"
    winner = wait_until(lambda: next(Path().glob(last), None), 200).parents[2]
    first.kill()
    decisions = Path("first/halving.json").read_bytes()
    shutil.rmtree("first")
    assert f"from step {STEPS - 2}" in spawn(*command, "run_dir=second", LEASE_S=2).finish()
    assert Path("bucket/halving.json").read_bytes() == decisions
    statuses = {
        path.parent: open_run(path.parent).status for path in Path().glob("bucket/*/run.json")
    }
    assert (statuses.pop(winner), list(statuses.values())) == ("finished", ["pruned"] * 2)
    assert_identical(winner, Path("second", winner.name))
    output = spawn(*ANYRANK, "resume", f"file://{tmp_path / winner}", "--trust").finish(2)
    assert "lies in a sweep" in output


@pytest.mark.extended
def test_a_checkpoint_of_a_gigabyte_is_mirrored_in_little_memory(spawn, store):
    large = [
        "model._target_=bucket_code.Large",
        "trainer.max_steps=2",
        "trainer.clip_grad_norm=null",
    ]
    large += ["optimizer.momentum=0", "trainer.micro_batch_size=12"]
    url, peak = store.new_url(), 0
    run = spawn(*alone([*RUN, *large]), "run_dir=run", f"remote={url}")
    while run.popen.poll() is None:
        for process in run.family():
            with suppress(psutil.Error):
                if "launch.mirror" in " ".join(process.cmdline()):
                    peak = max(peak, process.memory_info().rss)
        time.sleep(0.1)
    run.finish()
    print(f"The mirror's peak: {peak / 2**20:.0f} MiB")
    assert store.fs.size(f"{url}/model.safetensors") > 2**30
    assert 0 < peak < 2**29
