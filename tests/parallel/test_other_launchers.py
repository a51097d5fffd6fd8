"""`accelerate launch`, mpirun and srun train one run, and save all of it."""

import json
import os
import shutil
import signal
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import psutil
import pytest

from hfgpt2.errors import UserError
from hfgpt2.parallel.launcher import Place, place
from hfgpt2.parallel.rendezvous import first_slurm_host, group_environment
from hfgpt2.settings import hardware
from hfgpt2.settings.resolve import resolve_settings
from hfgpt2.storage.shards import ShardReader
from tests.support import faults, launch, runs, tiny

HALF = ("--per_device_train_batch_size", runs.GLOBAL_BATCH // 2)
BATCH_SCRIPT = {"SLURM_NTASKS": "20", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
SRUN = BATCH_SCRIPT | {
    "SLURM_STEP_NUM_TASKS": "20",
    "SLURM_STEP_TASKS_PER_NODE": "8(x2),4",
    "SLURM_STEP_NODELIST": "gpu[07-09]",
    "SLURM_NODEID": "2",
    "SLURM_PROCID": "17",
    "SLURM_LOCALID": "1",
}
CRAY = {"PMI_RANK": "5", "PMI_SIZE": "8", "PMI_LOCAL_RANK": "1", "PMI_LOCAL_SIZE": "4"}
ALONE = Place(0, 1, 0, 1)


def mpi(name, *numbers):
    fields = ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
    return {f"{name}_COMM_WORLD_{f}": str(n) for f, n in zip(fields, numbers, strict=True)}


@pytest.fixture
def environment(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    return os.environ


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (SRUN, Place(17, 20, 1, 4)),
        (SRUN | {"WORLD_SIZE": "20"}, Place(17, 20, 1, 4)),
        (SRUN | mpi("OMPI", 5, 8, 1, 4), Place(5, 8, 1, 4)),
        (mpi("MV2", 5, 8, 1, 4), Place(5, 8, 1, 4)),
        (CRAY, Place(5, 8, 1, 4)),
        (SRUN | {"RANK": "3", "WORLD_SIZE": "6", "LOCAL_RANK": "0"}, Place(3, 6, 0, 1)),
        (SRUN | {"WORLD_SIZE": "1"}, ALONE),
        (SRUN | {"SLURM_PTY_PORT": "1"}, ALONE),
        (BATCH_SCRIPT, ALONE),
    ],
)
def test_the_place_that_a_launcher_gives(environment, variables, expected):
    environment.update(variables)
    assert place() == expected


@pytest.mark.parametrize(
    ("hosts", "first"), [("a,b", "a"), ("gpu[07-09,12],x", "gpu07"), ("r[2,4]-n[3-5]", "r2-n3")]
)
def test_slurms_host_lists(hosts, first):
    assert first_slurm_host(hosts) == first


def test_two_slurm_jobs_meet_on_their_first_node_at_ports_of_their_own(environment):
    ports = set()
    for job in ("100", "101"):
        environment.clear()
        environment.update(SRUN, SLURM_JOB_ID=job)
        with group_environment():
            assert (environment["MASTER_ADDR"], environment["RANK"]) == ("gpu07", "17")
            assert place() == Place(17, 20, 1, 4)
            ports.add(environment["MASTER_PORT"])
    assert len(ports) == 2


@pytest.mark.parametrize(("seen", "card"), [(1, 0), (4, 1)], ids=["for each task", "for each node"])
def test_the_gpu_of_a_slurm_task(environment, monkeypatch, seen, card):
    environment.update(SRUN)
    monkeypatch.setattr("torch.cuda.device_count", lambda: seen)
    monkeypatch.setattr(hardware, "_cards", list)
    hardware.check_cards("cuda", place().local_size)
    assert hardware.card_index() == card
    with group_environment(card):
        assert environment["LOCAL_RANK"] == str(card)
    assert place() == Place(17, 20, 1, 4)


def test_mpis_variables_are_hidden_from_the_libraries_and_come_back(environment):
    variables = mpi("OMPI", 1, 2, 1, 2)
    environment.update(variables, WORLD_SIZE="1")
    with group_environment():
        assert place() == ALONE and not variables.keys() & environment.keys()
    assert variables.items() <= environment.items()


def test_mpi_nodes_learn_the_first_host_or_are_refused(environment, monkeypatch):
    environment.update(mpi("OMPI", 5, 8, 1, 4))
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(UserError, match=r"MASTER_ADDR.*mpi4py"), group_environment():
        pass
    world = SimpleNamespace(bcast=lambda _: "first")
    library = SimpleNamespace(MPI=SimpleNamespace(COMM_WORLD=world, Finalize=lambda: None))
    monkeypatch.setitem(sys.modules, "mpi4py", library)
    with group_environment():
        assert environment["MASTER_ADDR"] == "first"


def as_task_of(launcher):
    rank = os.environ["RANK"]
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR"):
        del os.environ[name]
    step = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_TASKS_PER_NODE": "2", "SLURM_NODEID": "0"}
    step |= {"SLURM_PROCID": rank, "SLURM_LOCALID": rank}
    os.environ.update(step if launcher == "srun" else mpi("OMPI", rank, 2, rank, 2))


@pytest.mark.parametrize(
    ("launcher", "engine"), [("srun", "none"), pytest.param("mpi", "zero2", marks=pytest.mark.slow)]
)
def test_tasks_train_together(model_dir, text_file, tmp_path, launcher, engine):
    more = (*HALF, "--deepspeed", engine, "--train_sampling_strategy", "sequential")
    words = runs.flags(model_dir, text_file, tmp_path, *more)
    launch.run(*words, ranks=2, before=partial(as_task_of, launcher)).ok()
    runs.assert_follows_plain_loop(tmp_path, model_dir, text_file)


def test_accelerates_settings_are_flags_that_ours_beat(environment, caplog):
    asked = {
        "USE_DEEPSPEED": "true",
        "DEEPSPEED_ZERO_STAGE": "3",
        "DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE": "cpu",
        "DEEPSPEED_OFFLOAD_PARAM_DEVICE": "none",
        "MIXED_PRECISION": "bf16",
        "GRADIENT_ACCUMULATION_STEPS": "4",
        "GRADIENT_CLIPPING": "0.25",
        "DYNAMO_BACKEND": "NO",
    }
    environment.update({f"ACCELERATE_{name}": value for name, value in asked.items()})
    settings = resolve_settings(["--use_cpu", "--gradient_accumulation_steps", "2"])
    sharding = settings.engine["zero_optimization"]
    assert (sharding["stage"], sharding["offload_optimizer"]) == (3, {"device": "cpu"})
    assert "offload_param" not in sharding and not settings.kernels.torch_compile
    assert (settings.precision, settings.trainer["max_grad_norm"]) == ("bf16", 0.25)
    assert settings.trainer["gradient_accumulation_steps"] == 2
    assert "wins over gradient_accumulation_steps 4 (accelerate)" in caplog.text
    with group_environment():
        assert not any(name.startswith("ACCELERATE_") for name in environment)

    environment["ACCELERATE_DEEPSPEED_CONFIG_FILE"] = json.dumps({"zero_optimization": True})
    assert resolve_settings(["--use_cpu"]).zero_stage == 1
    environment["ACCELERATE_USE_FSDP"] = "true"
    with pytest.raises(UserError, match="--use_fsdp"):
        resolve_settings(["--use_cpu"])


def sequential(model_dir, text_file, out):
    return runs.flags(model_dir, text_file, out, *HALF, "--train_sampling_strategy", "sequential")


def assert_saved_whole(out, model_dir, text_file):
    runs.assert_follows_plain_loop(out, model_dir, text_file)
    state = ShardReader(out / f"checkpoint-{runs.STEPS}", "optimizer")
    for name, weight in runs.weights(model_dir).items():
        assert state.shape(f"{name}/exp_avg") == weight.shape


@pytest.mark.parametrize("stage", [pytest.param("2", marks=pytest.mark.slow), "3"])
def test_accelerates_zero_saves_whole_tensors(model_dir, text_file, tmp_path, stage):
    env = {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_ZERO_STAGE": stage}
    done = launch.run(*sequential(model_dir, text_file, tmp_path), ranks=2, env=env).ok()
    assert f"at ZeRO stage {stage}" in done.stderr
    assert_saved_whole(tmp_path, model_dir, text_file)


@pytest.mark.slow
def test_the_real_accelerate(model_dir, text_file, tmp_path):
    start = ("accelerate", "launch", "--use_deepspeed", "--zero_stage", 3, "--num_processes", 2)
    start += ("--main_process_port", launch.free_port(), "--module", "hfgpt2")
    launch.run_command(*start, *sequential(model_dir, text_file, tmp_path)).ok()
    assert_saved_whole(tmp_path, model_dir, text_file)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("ompi_info"), reason="needs OpenMPI")
def test_the_real_mpirun(model_dir, text_file, tmp_path):
    start = ("mpirun", "--allow-run-as-root", "--oversubscribe", "-n", 2, "python", "-m", "hfgpt2")
    words = (*sequential(model_dir, text_file, tmp_path), "--deepspeed", "zero2")
    launch.run_command(*start, *words, env={"MASTER_PORT": str(launch.free_port())}).ok()
    assert_saved_whole(tmp_path, model_dir, text_file)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("ompi_info"), reason="needs OpenMPI")
def test_deepspeed_through_openmpi_stops_when_mpirun_dies_and_resumes(
    model_dir, text_file, tmp_path
):
    (hosts := tmp_path / "hostfile").write_text("localhost slots=2\n")
    out = tmp_path / "out"
    start = ["deepspeed", "--launcher", "openmpi", "--force_multi", "--hostfile", hosts]
    start += ["--no_ssh_check", "--master_addr", "127.0.0.1", "--launcher_args"]
    start += ["--allow-run-as-root --mca btl_tcp_if_include lo", "run_clm.py"]
    words = [*sequential(model_dir, text_file, out)[1:], "--deepspeed", "zero2"]
    env = {"MASTER_PORT": str(launch.free_port())}
    launch.run_command(*start, *words, env=env).ok()
    assert_saved_whole(out, model_dir, text_file)

    longer = [*map(str, [*start, *words, "--max_steps", 10**6])]
    log = {"stderr": subprocess.PIPE, "text": True}
    with psutil.Popen(longer, env=launch.command_environment(env), cwd=tiny.ROOT, **log) as run:
        assert any(f"step {runs.STEPS + 2}:" in line for line in run.stderr)
        (mpirun,) = run.children()
        ranks = mpirun.children()
        mpirun.kill()
        _, left = psutil.wait_procs(ranks, timeout=60)
        for rank in left:
            rank.kill()
    assert not left and len(list(out.glob("checkpoint-*"))) == 2


def test_a_killed_peer_gets_one_message(model_dir, text_file, tmp_path):
    kill = partial(faults.signal_after_step, 2, signal.SIGKILL, rank=1)
    done = launch.run(*sequential(model_dir, text_file, tmp_path), ranks=2, before=kill)
    assert done.code == 1 and "Traceback" not in done.stderr, done.stderr
    assert done.stderr.count("hfgpt2: another rank has ended") == 1
