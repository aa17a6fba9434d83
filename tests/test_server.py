"""The `serve` command's JSON API, over real loopback connections."""

import io
import json
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial

import httpx
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from servers import (
    FORMULA_NAME,
    MARKUP_NAME,
    make_drug_graph,
    start_server,
    train_drug_run,
    wait_until,
)

from neuralkg_sf import Predictor, Run
from neuralkg_sf.runs.directory import PRETRAINED_PATH
from neuralkg_sf.server import score_cache
from neuralkg_sf.server.access import TOKEN_VARIABLE
from neuralkg_sf.server.app import MAX_BODY_BYTES
from neuralkg_sf.server.jobs import MAX_PENDING_JOBS

QUERY = {"head": "D0", "relation": "P2"}
MISSING_FACT = QUERY | {"tail": "S0"}
WRONG_FACT = {"head": "D1", "relation": "P2", "tail": "S7"}
TOKEN = "0123456789abcdef"
WAIT = {"wait_seconds": 120}


@contextmanager
def open_client(*arguments):
    with start_server(*arguments) as url, create_client(url) as client:
        yield client


def create_client(url):
    return httpx.Client(base_url=f"{url}/api", timeout=120, trust_env=False)


def read_json(response):
    assert response.status_code == 200, response.text
    return response.json()


def assert_records_equal(records, frame):
    pd.testing.assert_frame_equal(
        pd.DataFrame(records)[frame.columns],
        frame.reset_index(drop=True),
        check_dtype=False,
        atol=1e-5,
    )


def list_decisions(client):
    facts = read_json(client.get("decisions"))["facts"]
    return [(fact["head"], fact["tail"], fact["decision"]) for fact in facts]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train_drug_run(tmp_path_factory.mktemp("server"))


@pytest.fixture(scope="module")
def client(run, tmp_path_factory):
    """A client of a shared server, on which no test stores a decision."""
    with open_client(run.path, "--decisions", tmp_path_factory.mktemp("shared") / "d") as client:
        yield client


@pytest.fixture
def run_copy(run, tmp_path):
    return shutil.copytree(run.path, tmp_path / "run")


def test_graph_describes_run(client, run):
    graph = read_json(client.get("graph"))
    assert (graph["model"], graph["entities"], graph["facts"]) == ("NBFNet", 90, 134)
    assert {"relation": "P1", "label": "inhibits", "facts": 60} in graph["relations"]


def test_search_finds_labels_in_any_case(client):
    entities = read_json(client.get("search", params={"text": "ENZYME 1", "top_k": 3}))["entities"]
    assert len(entities) == 3
    assert entities[0] == {"entity": "E1", "label": "enzyme 1", "types": ["enzyme"], "facts": 5}
    assert read_json(client.get("entity", params={"name": "enzyme 1"})) == entities[0]


@pytest.mark.parametrize(
    "options", [{}, {"top_k": 3, "keep_known": True}, {"entity_type": "enzyme"}], ids=str
)
def test_predict_equals_python_api(client, run, options):
    queries = [{"head": "drug 0", "relation": "treats"}, {"relation": "P2", "tail": "S1"}]
    answers = read_json(client.post("predict", json={"queries": queries, **options}))["answers"]
    for query, records in zip(queries, answers, strict=True):
        assert_records_equal(records, run.predict(**query, **options))


def test_score_equals_python_api(client, run):
    triples = [MISSING_FACT, WRONG_FACT, MISSING_FACT | {"head": FORMULA_NAME}]
    records = read_json(client.post("score", json={"triples": triples}))["triples"]
    assert_records_equal(records, run.score(triples))


def test_explain_returns_edges_of_each_path(client):
    explanation = read_json(client.post("explain", json=MISSING_FACT))
    edges = explanation["evidence"][0]["edges"]
    assert explanation["kind"] == "paths"
    assert [(edge["head"], edge["relation"], edge["tail"], edge["reversed"]) for edge in edges] == [
        ("D0", "P1", "E0", False),
        ("E0", "P3", "S0", False),
    ]


def test_facts_are_paginated_and_scored(client, run):
    expected = run.score(run.list_facts("S7")[["head", "relation", "tail"]])
    page = read_json(client.get("facts", params={"entity": "disease 7", "offset": 1, "top_k": 2}))
    assert page["total"] == len(expected) == 6
    assert_records_equal(page["facts"], expected[1:3][["head", "tail", "probability"]])
    assert read_json(client.get("facts", params={"entity": "S7", "offset": 10**30}))["facts"] == []


@pytest.mark.parametrize(
    "filters", [{}, {"relation": "treats"}, {"entity": "drug 0"}, {"min_probability": 0.3}], ids=str
)
def test_complete_equals_python_api(client, run, filters):
    page = read_json(client.get("complete", params={"top_k": 5, **filters, **WAIT}))
    assert page["note"] is None
    assert_records_equal(page["facts"], run.complete(top_k=5, **filters))


def test_audit_gives_wrong_fact_its_alternative(client):
    facts = read_json(client.get("audit", params={"relation": "P2", **WAIT}))["facts"]
    assert WRONG_FACT.items() <= facts[0].items()
    alternative = facts[0]["alternative"]
    assert (alternative["head"], alternative["tail_label"]) == ("D1", "disease 1")
    assert alternative["probability"] > facts[0]["probability"]


def test_list_cut_short_by_time_limit_has_note(run_copy):
    with open_client(run_copy, "--max_seconds", 1e-9) as client:
        assert "--max_seconds" in read_json(client.get("audit", params=WAIT))["note"]


def test_unfinished_list_reports_progress_and_is_cancelled_at_shutdown(run_copy, monkeypatch):
    has_exited = threading.Event()

    def complete_forever(self, on_progress, **_):
        try:
            wait_until(lambda: on_progress(1, 4))
        finally:
            has_exited.set()

    monkeypatch.setattr(Run, "complete", complete_forever)
    with open_client(run_copy) as client:
        wait_until(lambda: client.get("complete?wait_seconds=0.1").json() == {"progress": 0.25})
        read_json(client.post("predict", json={"queries": [QUERY]}))
        status_codes = [
            client.get("complete", params={"entity": f"D{index}", "wait_seconds": 0}).status_code
            for index in range(MAX_PENDING_JOBS + 1)
        ]
        assert status_codes == [202] * MAX_PENDING_JOBS + [429]
    assert has_exited.wait(10)


def test_embedding_model_without_labels_is_served(demo_runs, tmp_path):
    run, query = demo_runs["RGCN"], {"head": "Uma Ashby", "relation": "parent_of"}
    with open_client(run.path, "--decisions", tmp_path / "d") as client:
        ((answer, *_),) = read_json(client.post("predict", json={"queries": [query]}))["answers"]
        assert answer["label"] == answer["entity"] == run.predict(**query)["entity"][0]
        explanation = read_json(client.post("explain", json=query | {"tail": answer["entity"]}))
        assert explanation["kind"] == "facts" and len(explanation["evidence"]) == 5
        response = client.get("audit", params=WAIT)
        assert response.status_code == 422 and "audit" in response.json()["detail"]


@pytest.mark.parametrize("max_bytes", [2**20, 4000])
def test_repeated_query_is_scored_again_only_if_cache_is_full(run_copy, monkeypatch, max_bytes):
    monkeypatch.setattr(score_cache, "MAX_CACHE_BYTES", max_bytes)
    calls, iterate_scores = [], Predictor.iterate_scores
    with open_client(run_copy) as client:
        expected = read_json(client.post("predict", json={"queries": [QUERY]}))
        monkeypatch.setattr(
            Predictor, "iterate_scores", lambda *args: calls.append(args) or iterate_scores(*args)
        )
        actual = read_json(client.post("predict", json={"queries": [QUERY]}))
    assert_records_equal(actual["answers"][0], pd.DataFrame(expected["answers"][0]))
    assert bool(calls) == (max_bytes == 4000)


def test_concurrent_requests_are_batched_and_equal_serial_ones(client, run_copy, monkeypatch):
    names = [f"D{index}" for index in range(15)] + ["missing"]
    bodies = [{"queries": [QUERY | {"head": name}], "top_k": 90} for name in names]

    def post_body(client, body):
        response = client.post("predict", json=body).json()
        if "detail" in response:
            return response
        return {answer["entity"]: answer["probability"] for answer in response["answers"][0]}

    expected = [post_body(client, body) for body in bodies]
    batch_sizes, predict_many = [], Run.predict_many

    def record_batch(self, queries, **options):
        batch_sizes.append(len(queries))
        return predict_many(self, queries, **options)

    monkeypatch.setattr(Run, "predict_many", record_batch)
    with open_client(run_copy) as uncached_client, ThreadPoolExecutor(16) as pool:
        actual = list(pool.map(partial(post_body, uncached_client), bodies + bodies[:-1] * 4))
    assert actual == [pytest.approx(each, abs=1e-5) for each in expected + expected[:-1] * 4]
    assert "Unknown entity 'missing'" in actual[15]["detail"]
    assert max(batch_sizes) > 1


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("predict", {"queries": [QUERY | {"head": "D00"}]}, "Unknown entity 'D00'. Did you mean"),
        ("predict", {"queries": [QUERY | {"head": "twin"}]}, "D21"),
        ("predict", {"queries": [QUERY | {"relation": "cures"}]}, "Unknown relation 'cures'"),
        ("predict", {"queries": [MISSING_FACT]}, "queries.0: give either a head or a tail"),
        ("predict", {"queries": [QUERY], "entity_type": "planet"}, "planet"),
        ("predict", {"queries": [QUERY], "top_k": 0}, "top_k: Input should be greater"),
        ("predict", {"queries": [QUERY] * 11, "top_k": 1000}, "at most 10,000"),
        ("predict", {"queries": []}, "at least 1 item"),
        ("score", {"triples": [MISSING_FACT] * 1001}, "at most 1000 items"),
        ("score", {"triples": [QUERY]}, "triples.0.tail: Field required"),
        ("explain", MISSING_FACT | {"topk": 1}, "topk: Extra inputs"),
        ("complete?min_probability=nan", None, "min_probability"),
        ("complete?relation=cures", None, "Unknown relation 'cures'"),
        ("audit?offset=-1", None, "offset"),
        ("facts", None, "entity: Field required"),
        ("entity?name=nobody", None, "Unknown entity 'nobody'"),
    ],
)
def test_invalid_request_gets_422_with_cause(client, path, body, cause):
    response = client.request("POST" if body else "GET", path, json=body)
    assert response.status_code == 422
    assert cause in response.json()["detail"]


@pytest.mark.parametrize(
    "content",
    [b"", b"{", b"\xff\xfe{", b"[" * 10**5, b'{"top_k": NaN}', b'{"\\ud800": 1}'],
    ids=len,
)
def test_malformed_body_gets_4xx(client, content):
    response = client.post("predict", content=content, headers={"content-type": "application/json"})
    assert response.is_client_error and response.json()["detail"]


def test_wrong_method_gets_405(client):
    assert client.get("predict").status_code == 405


names = st.sampled_from(["D0", "P2", "twin", "?", " ", "\ud800", "\0", MARKUP_NAME]) | st.text()
values = names | st.none() | st.integers() | st.floats() | st.lists(names, max_size=1)
triples = st.fixed_dictionaries({}, optional=dict.fromkeys(MISSING_FACT, values)).map(QUERY.__or__)


@settings(max_examples=60)
@given(triples, st.dictionaries(st.sampled_from(["top_k", "entity_type", "inverse"]), values))
def test_arbitrary_json_never_causes_server_error(client, triple, options):
    for path, body in {
        "predict": {"queries": [triple], **options},
        "score": {"triples": [triple]},
        "explain": triple | options,
    }.items():
        headers = {"content-type": "application/json"}
        assert client.post(path, content=json.dumps(body), headers=headers).status_code in (
            200,
            422,
        )


def test_path_in_request_is_not_read(client, tmp_path):
    (path := tmp_path / "facts.csv").write_text("head,relation,tail\nD0,P2,S0\n")
    for endpoint, body in [
        ("score", {"triples": str(path)}),
        ("predict", {"queries": str(path)}),
        ("predict", {"queries": [QUERY], "candidates": str(path)}),
        ("predict", {"queries": [QUERY], "entity_type": str(path)}),
    ]:
        assert client.post(endpoint, json=body).status_code == 422
    assert client.get(client.base_url.join("/%2e%2e/app.py")).status_code == 404


@pytest.mark.parametrize("is_chunked", [False, True])
def test_oversized_body_gets_413(client, is_chunked):
    content = json.dumps({"queries": [QUERY]}).encode().ljust(MAX_BODY_BYTES)
    headers = {"content-type": "application/json"}
    for body, expected_status in ((content, 200), (content + b" ", 413)):
        response = client.post("predict", content=[body] if is_chunked else body, headers=headers)
        assert response.status_code == expected_status


def test_schema_lists_endpoints_and_has_no_cdn_page(client):
    paths = read_json(client.get(client.base_url.join("/openapi.json")))["paths"]
    endpoints = ("search", "predict", "score", "explain", "complete", "audit", "decisions")
    assert {f"/api/{name}" for name in endpoints} <= paths.keys()
    for path in ("/docs", "/redoc"):
        assert client.get(client.base_url.join(path)).status_code == 404


def test_default_address_is_loopback(client):
    assert client.base_url.host == "127.0.0.1"


@pytest.mark.parametrize(
    ("headers", "expected_status"),
    [
        ({"host": "other.example"}, 400),
        ({"origin": "http://other.example"}, 403),
        ({"sec-fetch-site": "same-site"}, 403),
        ({"content-type": "text/plain"}, 422),
    ],
)
def test_request_for_another_site_stores_nothing(client, headers, expected_status):
    response = client.put("decisions", json=WRONG_FACT | {"decision": "rejected"}, headers=headers)
    assert response.status_code == expected_status
    assert "access-control-allow-origin" not in response.headers
    assert list_decisions(client) == []


def test_every_endpoint_requires_token(run_copy, monkeypatch, capsys):
    monkeypatch.setenv(TOKEN_VARIABLE, TOKEN)
    with open_client(run_copy) as client:
        schema = read_json(client.get(client.base_url.join("/openapi.json")))
        for path, methods in schema["paths"].items():
            for method, operation in methods.items():
                assert client.request(method, client.base_url.join(path)).status_code == 401
                assert operation["security"]
        read_json(client.get("graph", headers={"authorization": f"Bearer {TOKEN}"}))
    assert TOKEN not in "".join(capsys.readouterr())


def test_generated_token_is_printed_in_url(run_copy, capsys):
    with open_client(run_copy, "--allowed_hosts", "graph.example") as client:
        token = capsys.readouterr().out.split("/#token=")[1].strip()
        headers = {"host": "graph.example"}
        assert client.get("graph", headers=headers).status_code == 401
        read_json(client.get("graph", headers=headers | {"authorization": f"Bearer {token}"}))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--port", 70000], "port must be from 0 to 65535"),
        (["--host", ""], "host is empty"),
        (["--allowed_hosts", "https://graph.example"], "without a scheme or port"),
        (["--list_size", 0], "list_size must be positive"),
        (["--max_seconds", "nan"], "max_seconds must be positive"),
        (["--decisions", "."], "--decisions"),
        (["--decisions", PRETRAINED_PATH / "decisions.sqlite"], "upgrade of the package"),
    ],
)
def test_invalid_flag_is_refused(run, run_cli, flags, message):
    assert message in run_cli("serve", run.path, "--port", 0, *flags, fails=True)


def test_busy_port_is_refused(run, run_cli):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        assert "Cannot listen" in run_cli("serve", run.path, "--port", port, fails=True)


def test_other_file_is_not_overwritten_by_decisions(run, run_cli, tmp_path):
    (tmp_path / "table.csv").write_text("head,relation,tail,decision\n")
    with closing(sqlite3.connect(tmp_path / "other.sqlite")) as connection:
        connection.execute("CREATE TABLE decisions (id)")
    for path in (tmp_path / "table.csv", tmp_path / "other.sqlite"):
        content = path.read_bytes()
        error = run_cli("serve", run.path, "--port", 0, "--decisions", path, fails=True)
        assert "Cannot keep decisions" in error and path.read_bytes() == content


def test_last_decision_wins_under_id_and_label(run_copy):
    by_label = {"head": "drug 1", "relation": "treats", "tail": "disease 7"}
    with open_client(run_copy) as client:
        read_json(client.put("decisions", json=WRONG_FACT | {"decision": "accepted"}))
        read_json(client.put("decisions", json=MISSING_FACT | {"decision": "accepted"}))
        read_json(client.put("decisions", json=by_label | {"decision": "rejected"}))
        assert list_decisions(client) == [("D1", "S7", "rejected"), ("D0", "S0", "accepted")]
        facts = read_json(client.get("facts?entity=D1"))["facts"]
        assert {fact["tail"]: fact["decision"] for fact in facts} == {"E1": None, "S7": "rejected"}
        read_json(client.put("decisions", json=WRONG_FACT | {"decision": None}))
        unknown = MISSING_FACT | {"tail": "nobody", "decision": "accepted"}
        assert client.put("decisions", json=unknown).status_code == 422
        assert list_decisions(client) == [("D0", "S0", "accepted")]


def test_two_servers_lose_no_concurrent_decision(run_copy):
    bodies = [MISSING_FACT | {"head": f"D{index}", "decision": "accepted"} for index in range(32)]
    with open_client(run_copy) as first, open_client(run_copy) as second:
        with ThreadPoolExecutor(8) as pool:
            clients = [first, second] * 16
            list(
                pool.map(lambda c, body: read_json(c.put("decisions", json=body)), clients, bodies)
            )
        assert len(list_decisions(first)) == 32


def test_decisions_survive_kill(run_copy):
    command = [sys.executable, "-m", "neuralkg_sf", "serve", run_copy, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = next(line.split()[1] for line in process.stdout if line.startswith("Serving"))
            with create_client(url.removesuffix("/")) as client:
                read_json(client.put("decisions", json=WRONG_FACT | {"decision": "rejected"}))
        finally:
            process.send_signal(signal.SIGKILL)
    with open_client(run_copy) as client:
        assert list_decisions(client) == [("D1", "S7", "rejected")]


def test_decisions_on_another_graph_stay_with_it_when_it_shrinks(run_copy, tmp_path):
    facts, path = make_drug_graph()[0], tmp_path / "facts.csv"
    facts.to_csv(path, index=False)
    with open_client(run_copy, "--data_path", path) as client:
        read_json(client.put("decisions", json=MISSING_FACT | {"decision": "accepted"}))
    assert list(tmp_path.rglob("*.sqlite")) == [tmp_path / "facts.csv.decisions.sqlite"]
    facts[facts["head"] != "D0"].to_csv(path, index=False)
    with open_client(run_copy, "--data_path", path) as client:
        assert list_decisions(client) == [("D0", "S0", "accepted")]
        read_json(client.put("decisions", json=MISSING_FACT | {"decision": None}))
        assert list_decisions(client) == []


def test_failed_write_gets_503(run_copy):
    with open_client(run_copy) as client:
        (run_copy / "decisions.sqlite").write_text("damaged" * 100)
        response = client.put("decisions", json=WRONG_FACT | {"decision": "rejected"})
    assert response.status_code == 503 and "decisions.sqlite" in response.json()["detail"]


def test_download_is_read_by_add_facts_and_negatives(run_copy, run_cli, tmp_path):
    accepted = [MISSING_FACT, MISSING_FACT | {"head": FORMULA_NAME}]
    rejected = [MISSING_FACT | {"head": f"D{index}", "tail": "S14"} for index in range(12)]
    with open_client(run_copy) as client:
        for decision, triples in {"accepted": accepted, "rejected": rejected}.items():
            for triple in triples:
                read_json(client.put("decisions", json=triple | {"decision": decision}))
        (tmp_path / "decisions.csv").write_bytes(client.get("decisions.csv").content)
    table = pd.read_csv("decisions.csv")
    assert table["head"][1] == f"'{FORMULA_NAME}" and table["head_label"][0] == "drug 0"
    flags = ["--add_facts", "decisions.csv", "--triples", "decisions.csv", "--format", "json"]
    scores = pd.read_json(io.StringIO(run_cli("predict", run_copy, *flags)))
    assert scores["known"].tolist() == [True] * 2 + [False] * 12
    assert "12 " in run_cli("calibrate", run_copy, "--negatives", "decisions.csv")
