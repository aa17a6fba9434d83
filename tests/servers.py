"""Runs the `serve` command for the tests of the API, the page and the documentation."""

import threading
import time
from contextlib import contextmanager
from itertools import product
from unittest.mock import patch

from pandas import DataFrame

import neuralkg_sf
from neuralkg_sf.cli import main

MARKUP_NAME = '<img src=x onerror="document.title=1"> & #a=b'
FORMULA_NAME = "=SUM(1,2)"


def wait_until(condition, timeout=120):
    """Return the first true result of `condition`."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"The condition was false for {timeout} seconds."
        time.sleep(0.01)
    return result


@contextmanager
def start_server(*arguments):
    """Run `serve` in a thread, on a free loopback port. Yields its URL, without a final slash."""
    from neuralkg_sf.server import launch

    servers, create_server = [], launch.create_server

    def record_server(app):
        servers.append(create_server(app))
        return servers[0]

    command = ["serve", *map(str, arguments), "--port", "0"]
    thread = threading.Thread(target=main, args=[command], daemon=True)
    with patch.object(launch, "create_server", record_server):
        thread.start()
        wait_until(lambda: not thread.is_alive() or (servers and servers[0].started))
    assert thread.is_alive(), "serve has exited: see the captured stderr."
    try:
        yield launch.format_url(servers[0].servers[0].sockets[0]).removesuffix("/")
    finally:
        servers[0].should_exit = True
        thread.join()


def make_drug_graph():
    """Return facts and an entity table. A drug treats the disease that its enzyme causes.

    The fact (D0, treats, S0) is missing, and (D1, treats, S7) is wrong.
    """
    drugs = [*(f"D{index}" for index in range(58)), FORMULA_NAME, MARKUP_NAME]
    facts = [(f"E{index}", "P3", f"S{index}") for index in range(15)] + [("D1", "P2", "S7")]
    for index, drug in enumerate(drugs):
        facts.append((drug, "P1", f"E{index % 15}"))
        if index > 1:
            facts.append((drug, "P2", f"S{index % 15}"))
    kinds = product([("D", "drug"), ("E", "enzyme"), ("S", "disease")], range(15))
    rows = [(f"{prefix}{index}", f"{kind} {index}", kind) for (prefix, kind), index in kinds]
    rows += [("P1", "inhibits", ""), ("P2", "treats", ""), ("P3", "<b>causes</b>", "")]
    rows += [("D20", "twin", "drug"), ("D21", "twin", "drug")]
    return (
        DataFrame(facts, columns=["head", "relation", "tail"]),
        DataFrame(rows, columns=["id", "label", "type"]),
    )


def train_drug_run(directory, **options):
    """Train a small NBFNet, or the model of `options`, on the drug graph with its labels."""
    facts, entity_table = make_drug_graph()
    entity_table.to_csv(directory / "labels.csv", index=False)
    options = options or {"model_name": "NBFNet", "num_layers": 2, "max_steps": 150}
    return neuralkg_sf.train(
        data_path=facts,
        entity_table=str(directory / "labels.csv"),
        output_dir=directory / "run",
        **options,
    )
