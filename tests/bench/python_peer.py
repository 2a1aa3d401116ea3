"""Times `melee worker` against `durable-actors dev`, each called from one thread of a Python client.

Both run as they start by default, with their data in the temporary folder, and take turns. The peer is installed from
PyPI into a virtual environment outside the repository. A ratio above 1 is in melee's favour.
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys

import harness
from harness import Server, Wrong, output, progress, show

PEER = "durable-actors"


def install(folder):
    if not (folder / "bin" / PEER).exists():
        progress(f"Installing {PEER} in {folder}")
        output(sys.executable, "-m", "venv", folder)
        output(folder / "bin/pip", "install", f"{PEER}[cli]")


@contextlib.contextmanager
def serving_peer(folder):
    program = folder / "bin" / PEER
    with Server("actors_app", [program, "dev", "--storage", "local", "--port", "{port}"]) as server:
        # A setting from outside could name a remote store or server. Telemetry is off unless a setting turns it on.
        server.env = {name: value for name, value in server.env.items() if not name.startswith("DURABLE_ACTORS_")}
        server.env["DURABLE_ACTORS_CONTROL_PLANE_URL"] = f"http://127.0.0.1:{server.port}"
        server.env["NO_PROXY"] = server.env["no_proxy"] = "127.0.0.1"
        try:
            server.start("/v1/projects/local/deployment/contract")
            output(program, "generate", cwd=server.root, env=server.env)
            yield server
        finally:
            if server.process:  # It has processes for each actor, which it is asked to end itself.
                server.process.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    server.process.wait(60)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3, help="for each rate in each round (default: 3)")
    parser.add_argument("--rounds", type=int, default=3, help="(default: 3)")
    harness.add_peers_option(parser)
    harness.add_melee_option(parser)
    options = parser.parse_args()
    folder = options.peers.resolve() / PEER
    install(folder)
    with harness.prepared(options.melee):
        with harness.melee_server("melee_app", "worker") as worker, serving_peer(folder) as peer:
            worker.start(None)
            sides = {"melee": (sys.executable, worker), PEER: (folder / "bin/python", peer)}
            rounds = {name: [] for name in sides}
            for number in range(options.rounds):
                for name, (python, server) in sides.items():
                    words = harness.HERE / "python_client.py", name, str(options.seconds), f"round{number}"
                    rounds[name].append(json.loads(output(python, *words, cwd=server.root, env=server.env)))
                    progress(f"round {number + 1} of {options.rounds}, {name}: {rounds[name][-1]}")
        harness.print_head("Workload, one thread", "melee worker", f"{PEER} dev", "Ratio")
        for title in rounds["melee"][0]:
            ours, theirs = (statistics.median(rates[title] for rates in rounds[name]) for name in sides)
            harness.print_row(title, show(ours, "/s"), show(theirs, "/s"), show(ours / theirs, "x"))
        harness.print_setting(f"{PEER} {output(folder / 'bin' / PEER, '--version').split()[-1]}")
    print(f"Method: the median of {options.rounds} rounds of {options.seconds:g} s for each rate.")


if __name__ == "__main__":
    try:
        main()
    except Wrong as error:
        sys.exit(str(error))
