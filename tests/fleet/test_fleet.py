"""A real scheduler and real workers, on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import onnx.utils
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import accelc
from accelc.fleet import client, host, services
from accelc.fleet.credentials import full_address, write_credentials
from accelc.fleet.site import open_fleet
from accelc.support.machine import usable_processors
from accelc.targets.environments import interpreters_for
from accelc.targets.registry import CPU
from target_options import DEVICES, installed
from toolkit import ACCELC, assert_dense, cli, has_ended, rows, save_dense, wait_until

two_cores = pytest.mark.skipif(
    sys.platform != "linux" or len(usable_processors()) < 2, reason="each worker is pinned to a core of its own"
)
pytestmark = pytest.mark.xdist_group("fleet")


class Cluster:
    def __init__(self, folder, stack):
        self.folder, self.stack, self.keys = folder, stack, folder / "keys"
        write_credentials(self.keys)
        self.scheduler = self.start("serve", "127.0.0.1:0")
        self.address = self.announcement(self.scheduler)["address"]

    def start(self, verb, address, core=None, home="home"):
        process = subprocess.Popen(
            [*ACCELC, "fleet", verb, address, "--credentials", self.keys, "--json"],
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"ACCELC_HOME": str(self.folder / home)},
            preexec_fn=None if core is None else lambda: os.sched_setaffinity(0, [usable_processors()[core]]),
        )
        self.stack.enter_context(process)
        self.stack.callback(process.kill)
        return process

    def join(self, *cores):
        workers = [self.start("join", self.address, core, f"home{core}") for core in cores]
        return {self.announcement(worker)["id"]: worker for worker in workers}

    @staticmethod
    def announcement(process):
        return json.loads("".join(iter(process.stdout.readline, "}\n")) + "}") if process.stdout.buffer.peek(1) else {}

    def compile(self, model, **options):
        defaults = {"target": "cpu", "engine": "ort", "budget": "1h", "fleet": self.address, "credentials": self.keys}
        return accelc.compile(model, **defaults | options)


@contextmanager
def running_cluster(folder):
    with ExitStack() as stack:
        yield Cluster(folder, stack)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with running_cluster(tmp_path_factory.mktemp("fleet")) as shared:
        if DEVICES in os.environ:
            adopt = ["setup", "dml", "--python", installed("windows/python")]
            cli(*adopt, env={"ACCELC_HOME": str(shared.folder / "home0")}, check=True)
        shared.workers = shared.join(0, 1)
        yield shared


def trials():
    lines = [line for path in Path("tuning_logs/cpu").glob("*.jsonl") for line in path.read_text().splitlines()]
    return [json.loads(line) for line in lines]


@pytest.mark.parametrize(
    ("text", "address"),
    [("lab-1", "tls://lab-1:8786"), (" TCP://10.1.1.1:9/ ", "tcp://10.1.1.1:9"), ("[::1]:80", "tls://[::1]:80")],
)
def test_addresses_mean_tls_unless_they_say_otherwise(text, address):
    assert full_address(text) == address


@given(st.text("tlscp:/[].0129a ", max_size=14))
def test_any_text_is_an_address_or_a_clear_error(text):
    try:
        address = full_address(text)
    except accelc.InputError as error:
        address = error.message
    assert repr(text) in address or full_address(address) == address


def test_credentials_are_private_and_never_overwritten():
    assert cli("fleet", "init", "keys").returncode == 0
    before = Path("keys/client.pem").read_bytes()
    assert os.name == "nt" or Path("keys/client.pem").stat().st_mode & 0o077 == 0
    assert cli("fleet", "init", "keys").returncode == 2
    assert Path("keys/client.pem").read_bytes() == before


def test_a_name_that_only_this_machine_can_reach_is_refused(monkeypatch):
    write_credentials(Path("keys"))
    monkeypatch.setattr(socket, "gethostbyname", {"lab-1": "127.0.1.1"}.__getitem__)
    with pytest.raises(accelc.InputError, match=r"lab-1 means 127\.0\.1\.1.*\n.*network address"):
        services.serve("lab-1:8786", Path("keys"), pytest.fail)


@two_cores
def test_members_take_ports_that_are_known_ahead_and_one_that_is_in_use_is_named(cluster):
    with client.connect(cluster.address, cluster.keys) as connection:
        ports = [int(address.rpartition(":")[2]) for address in client.ask_scheduler(connection)]
    assert len(ports) == 2
    assert all(8790 <= port <= 8809 for port in ports)
    with patch.object(host, "advertise"), pytest.raises(accelc.InputError, match=f"Port {ports[0]} is in use"):
        services.join(cluster.address, cluster.keys, ports[0], pytest.fail)


def test_a_single_machine_imports_none_of_it():
    program = "import sys, accelc.cli, accelc.api.compile, accelc.bench.bench; print(*sys.modules)"
    assert not {"distributed", "dask"} & set(
        subprocess.check_output([sys.executable, "-c", program], text=True).split()
    )


@two_cores
def test_a_generator_is_tuned_on_the_fleet(cluster):
    from generative_models import decoder, greedy, some_tokens

    model, prompt = decoder(num_hidden_layers=1), some_tokens(9)
    with cluster.compile(model, generate=True, budget=0, out="generator").load_generator() as generator:
        assert generator.generate(prompt, max_tokens=5).tokens == greedy(model, prompt, 5)


@two_cores
def test_status_lists_machines_and_each_process_listens_on_its_own_port_alone(cluster):
    machines = json.loads(cli("fleet", "status", cluster.address, "--credentials", cluster.keys, "--json").stdout)
    assert {machine["id"] for machine in machines["machines"]} == set(cluster.workers)
    assert all(machine["targets"][0]["available"] for machine in machines["machines"])
    for process in (cluster.scheduler, *cluster.workers.values()):
        links = psutil.Process(process.pid).net_connections()
        assert [link.laddr.ip for link in links if link.status == "LISTEN"] == ["127.0.0.1"]


@two_cores
@pytest.mark.parametrize("how", ["none", "plain", "another fleet's"])
def test_a_client_without_the_credentials_is_refused(cluster, monkeypatch, how):
    monkeypatch.setattr(client, "CONNECT_SECONDS", 1)
    address, keys = cluster.address, None
    if how == "plain":
        address = address.replace("tls:", "tcp:")
    elif how != "none":
        keys = write_credentials(Path("other"))[0].parent
        (keys / "ca.pem").write_bytes((cluster.keys / "ca.pem").read_bytes())  # so it is the scheduler that refuses
    with pytest.raises(accelc.AccelcError, match="credentials"), open_fleet(address, keys):
        pass


@two_cores
def test_trials_spread_and_the_final_comparison_runs_on_one_machine(cluster):
    artifact = cluster.compile(save_dense("dense.onnx"), engine=None, budget="14s")
    measurements = artifact.variants[0].measurements
    assert measurements.machine in cluster.workers
    assert measurements.framework is None  # it is on the caller's machine
    challengers = [
        json.dumps(trial["candidate"])
        for trial in trials()
        if trial["candidate"]["settings"] and trial["speedup"] and not trial["final"]
    ]
    assert len(challengers) == len(set(challengers)) > 0
    assert_dense(accelc.load(artifact.path, strict=True).run({"x": rows(2)}), rows(2))


@two_cores
def test_weights_travel_once_and_a_machine_serves_one_run_at_a_time(cluster):
    Path("weights").write_bytes(os.urandom(5 << 20))
    files = {"weights": accelc.support.files.File.at(Path("weights"))}
    with open_fleet(cluster.address, cluster.keys) as ours, open_fleet(cluster.address, cluster.keys) as theirs:
        member, rival = ours.members[0], theirs.members[0]
        assert member.claim()
        with member.held():
            assert not rival.claim()
            for _ in range(2):
                with member.survey(CPU, None).working[0].interpreter.start(60) as worker:
                    worker.put(files)
                    assert worker.get("weights", Path("back")).sha256 == files["weights"].sha256
        assert member.bytes_sent == 5 << 20
        assert rival.claim()
        rival.abandon()


@two_cores
def test_bench_gives_one_table_with_no_ratio_across_machines(cluster):
    fleet = ["--fleet", cluster.address, "--credentials", cluster.keys]
    done = cli("bench", save_dense("dense.onnx"), "-t", "cpu", "--engine", "ort", "--json", *fleet)
    source, *remote = json.loads(done.stdout)["results"]
    assert source["label"] == "source"
    assert {row["machine"]["id"] for row in remote} == set(cluster.workers)
    assert all(row["status"] == "ok" and "over_framework" not in row for row in remote)


@two_cores
def test_a_target_that_no_machine_has_is_refused(cluster):
    with pytest.raises(accelc.UnavailableError, match="No machine in the fleet has rocm"):
        cluster.compile("resnet", target="rocm")


@two_cores
def test_directml_is_tuned_on_the_one_machine_that_has_it(cluster):
    installed("windows/python")
    assert not interpreters_for("dml", "dml")
    onnx.utils.extract_model(save_dense("dense.onnx"), "layer.onnx", ["x"], ["z"])
    (variant,) = cluster.compile("layer.onnx", target="dml", budget=0).variants
    assert (variant.status, variant.provider, variant.cpu_nodes) == ("tuned", "dml", ())
    assert variant.measurements.machine == next(iter(cluster.workers))
    assert list(Path("tuning_logs/dml").glob("*.jsonl"))


@two_cores
def test_mismatched_versions_are_named(cluster, monkeypatch):
    ours = client.get_versions(["accelc"])["packages"] | {"accelc": "99"}
    monkeypatch.setattr(client, "get_versions", lambda _: {"packages": ours})
    with pytest.raises(accelc.UnavailableError, match=r"has accelc 0\..*this machine has 99"):
        cluster.compile(save_dense("dense.onnx"))


@two_cores
def test_a_machine_that_is_cut_off_is_left_out_and_the_other_is_used(cluster, monkeypatch):
    monkeypatch.setattr(client, "CONNECT_SECONDS", 4)
    silent, other = cluster.workers
    cluster.workers[silent].send_signal(signal.SIGSTOP)
    try:
        with pytest.warns(accelc.AccelcWarning, match="does not answer"):
            variant = cluster.compile(save_dense("dense.onnx"), budget=0).variants[0]
    finally:
        cluster.workers[silent].send_signal(signal.SIGCONT)
    assert variant.measurements.machine == other


def kill_after_first_trial(process):
    """Gives the processes that it had started."""
    family = []

    def strike():
        wait_until(trials)
        family.extend(psutil.Process(process.pid).children(recursive=True))
        process.kill()

    threading.Thread(target=strike, daemon=True).start()
    return family


@two_cores
def test_work_moves_when_a_worker_is_killed_and_a_lost_scheduler_is_named(cluster, monkeypatch):
    """The last to use the shared cluster, which it destroys."""
    victim, survivor = cluster.workers
    family = kill_after_first_trial(cluster.workers[victim])
    with pytest.warns(accelc.AccelcWarning, match="is lost"):
        variant = cluster.compile(save_dense("dense.onnx")).variants[0]
    assert variant.measurements.machine == survivor
    assert {trial["status"] for trial in trials()} == {"ok"}
    assert len({json.dumps(trial["candidate"]) for trial in trials()}) >= 4  # the default and each tweak
    wait_until(lambda: all(map(has_ended, family)))

    Path("tuning_logs").rename("earlier")
    monkeypatch.setattr(client, "SILENCE_SECONDS", 2)
    monkeypatch.setattr("accelc.fleet.member.SILENCE_SECONDS", 8)
    kill_after_first_trial(cluster.scheduler)
    with pytest.raises(accelc.UnavailableError, match="scheduler is lost"):
        cluster.compile(save_dense("dense.onnx"))
    assert {trial["status"] for trial in trials()} == {"ok"}
