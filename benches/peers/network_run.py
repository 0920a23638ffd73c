"""The order of work in `networks.py`: prepare everything at once, then time one thing at a time."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path
from statistics import median

from network_results import HEADER, Results, Row, TuningTime
from peer_process import Peer
from processes import Deadline, Failure
from program import EXPORTERS, LOADS, TOLERANCE, Load, Network, Prepared, Program

# More first runs than this at once could exhaust the GPU's memory at batch 64.
MAX_FIRST_RUNS = 12


@contextlib.contextmanager
def noting_failure(row: Row, who: str) -> Iterator[None]:
    try:
        yield
    except Failure as failure:
        row.failures[who] = str(failure)


class Benchmark:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.options, self.deadline = options, Deadline(options.deadline)
        # One limit for the whole preparation leaves time to measure whatever is ready by then.
        self.preparation = Deadline(self.deadline.limit(options.prepare_timeout))
        self.folder = (options.folder or scratch / "models").resolve()
        self.folder.mkdir(parents=True, exist_ok=True)
        self.networks = [
            Network(name, self.folder, options.exporter) for name in dict.fromkeys(options.names)
        ]
        self.modes = [mode for mode in options.measure if mode != "tuning-time"]
        self.loads = {name: LOADS[name] for name in options.loads if self.modes}
        self.batches = sorted({load.batch for load in self.loads.values()})
        self.peer_loads = {name: LOADS[load.peer_load or name] for name, load in self.loads.items()}
        self.peer_batches = sorted({load.batch for load in self.peer_loads.values()})
        paths = {"gpulanes": options.program, "baseline": options.baseline}
        self.programs = {
            who: Program(path, options.device, scratch / who, self.deadline, options.dtype)
            for who, path in paths.items()
            if path
        }
        self.results = Results({"data": "from the host" if options.from_host else "on the device"})
        if options.exporter != EXPORTERS[0]:
            self.results.setup["exporter"] = options.exporter
        if options.dtype != "f16":
            self.results.setup["dtype"] = options.dtype
        if options.single_chain:
            self.results.setup["branches"] = "one chain"

        # A future's `result` raises the `Failure` of its step again in every row that needs it.
        self.exports: dict[str, Future[None]] = {}
        self.untuned: dict[tuple[str, str, int], Future[Prepared]] = {}
        self.peers: dict[tuple[str, int], Future[Peer]] = {}
        self.started_peers: list[Peer] = []
        self.tuned: dict[tuple[str, int, str], Prepared | Failure] = {}

    def close(self) -> None:
        """Stops the peers, and lets no further process start."""
        self.deadline.seconds = self.preparation.seconds = 0
        for peer in self.started_peers:
            peer.stop()

    def run(self) -> Results:
        self.prepare()
        self.announce("prepared")
        print(HEADER, flush=True)
        for network in self.networks:
            self.measure(network)
        self.announce("done")
        return self.results

    def announce(self, event: str) -> None:
        # One write keeps the lines of different threads apart.
        print(f"{self.deadline.elapsed():4.0f} s: {event}\n", end="", flush=True)

    def prepare(self) -> None:
        """Exports the networks and compiles both sides' kernels. Nothing is timed meanwhile."""
        jobs = self.options.jobs
        with (
            ThreadPoolExecutor(jobs) as exporters,
            ThreadPoolExecutor(jobs) as compilers,
            ThreadPoolExecutor(min(jobs, MAX_FIRST_RUNS)) as runners,
        ):
            for network in self.networks:
                name = network.name
                self.exports[name] = exporters.submit(self.export, network)
                for batch in () if self.options.no_peer else self.peer_batches:
                    self.peers[name, batch] = compilers.submit(self.start_peer, name, batch)
                for batch in self.batches:
                    for who in self.programs if "untuned" in self.modes else ():
                        first_run = runners.submit(self.run_untuned, who, network, batch)
                        self.untuned[who, name, batch] = first_run
            try:
                wait(self.peers.values())
                wait(self.untuned.values())
            except KeyboardInterrupt:
                # Otherwise the pools would finish all their work before the script could end.
                self.close()
                raise

    def export(self, network: Network) -> None:
        network.export({1, *self.batches}, self.preparation.limit())
        self.announce(f"exported {network.name}")

    def run_untuned(self, who: str, network: Network, batch: int) -> Prepared:
        self.exports[network.name].result()
        program = self.programs[who]
        prepared = program.prepare(network, batch, None, self.preparation.limit())
        # The kernels for the batches that gpulanes forms are compiled only under load.
        for load in self.loads.values():
            if load.batch == batch and load.peer_load:
                program.bench(network, load, prepared, ["--rounds=1"], self.preparation.limit())
        return prepared

    def start_peer(self, name: str, batch: int) -> Peer:
        timeout = self.preparation.limit()
        many_streams = any(load.in_flight > 1 for load in self.peer_loads.values())
        peer = Peer(name, batch, self.folder / f"{name}-{batch}.log", many_streams)
        self.started_peers.append(peer)
        self.results.setup["PyTorch"] = peer.receive(timeout)
        self.announce(f"compiled {name} for batch {batch} in PyTorch")
        return peer

    def measure(self, network: Network) -> None:
        if "tuning-time" in self.options.measure:
            for objective in ("latency", "throughput"):
                with contextlib.suppress(Failure):
                    self.tune(network, 1, objective)
        with_peer = [self.measure_peer(network, load) for load in self.loads]
        for batch in self.peer_batches:
            if (peer := self.peers.get((network.name, batch))) and not peer.exception():
                peer.result().stop()
        for template in with_peer:
            for mode in self.modes:
                row = replace(template, mode=mode, failures=dict(template.failures))
                self.measure_programs(network, row)
                self.results.rows.append(row)
                self.publish(row)

    def publish(self, result: Row | TuningTime) -> None:
        print(result, flush=True)
        if self.options.json:
            self.results.save(self.options.json)

    def measure_peer(self, network: Network, load_name: str) -> Row:
        row = Row(network.name, load_name, "")
        load, options = self.peer_loads[load_name], self.options
        if options.no_peer:
            return row
        with noting_failure(row, "PyTorch"):
            self.exports[network.name].result()
            peer = self.peers[network.name, load.batch].result()
            answer = peer.measure(
                self.deadline.limit(options.timeout),
                in_flight=load.in_flight,
                from_host=options.from_host,
                rounds=options.rounds,
            )
            row.peer_error = network.error(answer["output"], load.batch)
            row.peer, row.peer_form = answer["us"] / load.batch, answer["form"]
        return row

    def tune(self, network: Network, batch: int, objective: str) -> Prepared:
        """Tunes the program from empty caches, the first time that it is asked to."""
        key = (network.name, batch, objective)
        if key not in self.tuned:
            time = TuningTime(network.name, objective, batch)
            try:
                self.exports[network.name].result()
                tuned = self.programs["gpulanes"].prepare(
                    network, batch, objective, self.options.timeout
                )
                self.tuned[key], time.seconds = tuned, tuned.seconds
                if tuned.error > TOLERANCE:
                    time.failure = f"the values are off by {tuned.error:.1e}"
            except Failure as failure:
                self.tuned[key], time.failure = failure, str(failure)
            self.results.tuning.append(time)
            self.publish(time)
        outcome = self.tuned[key]
        if isinstance(outcome, Failure):
            raise outcome
        return outcome

    def tune_baseline(self, network: Network, load: Load) -> Prepared:
        """The baseline's tuning is not timed, so it starts with the kernels that it has."""
        untuned = self.untuned.get(("baseline", network.name, load.batch))
        return self.programs["baseline"].prepare(
            network,
            load.batch,
            load.objective,
            self.options.baseline_tuning_timeout,
            kernels_of=untuned.result() if untuned else None,
        )

    def measure_programs(self, network: Network, row: Row) -> None:
        load, prepared = self.loads[row.load], dict[str, Prepared]()
        for who in self.programs:
            with noting_failure(row, who):
                if row.mode == "untuned":
                    prepared[who] = self.untuned[who, network.name, load.batch].result()
                elif who == "gpulanes":
                    prepared[who] = self.tune(network, load.batch, load.objective)
                elif not self.options.untuned_baseline:
                    prepared[who] = self.tune_baseline(network, load)
            if "gpulanes" in row.failures:
                return
        row.error = prepared["gpulanes"].error
        row.baseline_error = prepared["baseline"].error if "baseline" in prepared else None

        samples: dict[str, list[float]] = {who: [] for who in prepared}

        def take_turns() -> None:
            for who, times in samples.items():
                with noting_failure(row, who):
                    times.append(self.time(who, network, load, prepared[who]))
            medians = {who: median(times) for who, times in samples.items() if times}
            row.ours, row.baseline = medians.get("gpulanes"), medians.get("baseline")

        take_turns()
        # Two processes of one build can differ by several percent, so one pair proves little.
        for _ in range(self.options.retries if row.is_slower() else 0):
            take_turns()

    def time(self, who: str, network: Network, load: Load, prepared: Prepared) -> float:
        options = self.options
        flags = [f"--rounds={options.rounds}", *["--single-chain"] * options.single_chain]
        report = self.programs[who].bench(network, load, prepared, flags, options.timeout)
        self.results.setup["device"] = report["device"]["name"]
        timing = report["runs"][0]["from_host" if options.from_host else "on_device"]
        return float(timing["us_per_run"]) / load.batch
