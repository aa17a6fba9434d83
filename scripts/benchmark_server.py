"""Compares the rate of `serve` under 16 clients with that of one call of `predict_many`.

    python scripts/benchmark_server.py [--model_name RGCN --dataset_name WN18RR] [--record]

A model other than `pretrained` has its default size and makes one training step. The server is a
separate process on loopback. Both sides answer the same test queries, and the answers are compared.
"""

import argparse
import io
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, redirect_stdout
from http.client import HTTPConnection
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import torch
from bench.timing import time_call
from published.server import RECORDS_PATH

import neuralkg_sf
from neuralkg_sf.inference.names import triples_to_frame

CLIENT_COUNT = 16
# (queries in a request, whether answers have probabilities)
CASES = ((1, True), (1, False), (32, False))
Query = dict[str, str]


@contextmanager
def start_server(*arguments: object) -> Iterator[str]:
    """Run `serve` on a free port, and yield its host and port."""
    command = [sys.executable, "-m", "neuralkg_sf", "serve", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            lines = (line for line in process.stdout or () if line.startswith("Serving"))
            yield urlsplit(next(lines).split()[1]).netloc
        finally:
            process.terminate()


def request_answers(
    address: str, queries: list[Query], request_size: int, probability: bool
) -> tuple[list[dict[str, Any]], float]:
    """Return all answers in query order, and the seconds. A client has one request in flight."""
    starts = range(0, len(queries), request_size)
    bodies = [
        json.dumps({"queries": queries[start : start + request_size], "probability": probability})
        for start in starts
    ]
    responses = [b""] * len(bodies)

    def run_client(first_index: int) -> None:
        with closing(HTTPConnection(address)) as connection:
            for index in range(first_index, len(bodies), CLIENT_COUNT):
                headers = {"Content-Type": "application/json"}
                connection.request("POST", "/api/predict", bodies[index].encode(), headers)
                responses[index] = connection.getresponse().read()

    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        seconds = time_call(lambda: list(pool.map(run_client, range(CLIENT_COUNT))))
    lists = (answers for response in responses for answers in json.loads(response)["answers"])
    return [answer for answers in lists for answer in answers], seconds


def measure_case(
    run: neuralkg_sf.Run, address: str, queries: list[Query], request_size: int, probability: bool
) -> dict[str, Any]:
    """Measure both rates on `queries`. The first query is only the warm-up."""
    warmup, *queries = queries
    run.predict_many([warmup], probability=probability)
    request_answers(address, [warmup], 1, probability)
    start = time.perf_counter()
    expected = run.predict_many(queries, probability=probability)
    direct_seconds = time.perf_counter() - start
    answers, served_seconds = request_answers(address, queries, request_size, probability)
    pairs = zip(answers, expected["score"], strict=True)
    return {
        "request_size": request_size,
        "probability": probability,
        "queries": len(queries),
        "direct_rate": round(len(queries) / direct_seconds, 1),
        "served_rate": round(len(queries) / served_seconds, 1),
        "max_score_difference": max(abs(answer["score"] - score) for answer, score in pairs),
    }


def prepare_run(model_name: str, dataset_name: str, directory: Path) -> tuple[Any, list[object]]:
    """Return a run on the dataset, and the arguments with which `serve` loads it."""
    if model_name == "pretrained":
        pretrained: Any = neuralkg_sf.load(model_name)
        run = pretrained.on(dataset_name=dataset_name)
        return run, [model_name, "--dataset_name", dataset_name]
    options = {"max_steps": 1, "limit_val_batches": 0.002, "limit_test_batches": 0.002}
    with redirect_stdout(io.StringIO()):
        run = neuralkg_sf.train(
            None, dataset_name=dataset_name, model_name=model_name, output_dir=directory, **options
        )
    return run, [run.path]


def list_test_queries(run: neuralkg_sf.Run) -> list[Any]:
    """Return the distinct head and tail queries of the test split, in a seeded random order."""
    table = triples_to_frame(run.dataset, run.dataset.test)
    queries = [
        query
        for end in ("head", "tail")
        for query in table[[end, "relation"]].drop_duplicates().to_dict("records")
    ]
    random.Random(0).shuffle(queries)
    return queries


def measure_model(model_name: str, dataset_name: str, query_count: int) -> Iterator[dict[str, Any]]:
    """Yield a record for each of `CASES` that suits the model."""
    hardware = f"{torch.cpu.get_capabilities()['cpu_name']}, {torch.get_num_threads()} threads"
    context = {"model_name": model_name, "dataset_name": dataset_name, "hardware": hardware}
    with tempfile.TemporaryDirectory() as directory:
        run, arguments = prepare_run(model_name, dataset_name, Path(directory))
        queries = list_test_queries(run)[: query_count + 1]
        _ = run.calibration  # Stored now, so that fitting it does not fill the server's cache.
        for request_size, probability in CASES:
            # Only an embedding model answers a query in less time than HTTP takes.
            if request_size == 1 or run.model.has_entity_embeddings:
                # A new server has an empty score cache.
                with start_server(*arguments, "--decisions", Path(directory) / "d") as address:
                    yield context | measure_case(run, address, queries, request_size, probability)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model_name", default="pretrained")
    parser.add_argument("--dataset_name", default="CoDEx-S")
    parser.add_argument("--query_count", type=int, default=512)
    parser.add_argument("--record", action="store_true", help="Add the results to results/.")
    arguments = parser.parse_args()
    for record in measure_model(
        arguments.model_name, arguments.dataset_name, arguments.query_count
    ):
        print(f"{record['served_rate'] / record['direct_rate']:.0%} {record}", flush=True)
        if arguments.record:
            with RECORDS_PATH.open("a", encoding="utf-8") as file:
                file.write(json.dumps(record) + "\n")


if __name__ == "__main__":
    main()
