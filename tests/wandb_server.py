"""A stand-in for the W&B service on loopback: enough for `wandb sweep`, `wandb agent` and a run."""

import gzip
import json
import re
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import product

import yaml

PROJECT = {"id": "p", "name": "project", "entity": {"id": "e", "name": "team"}}


class StandInServer(ThreadingHTTPServer):
    """Schedules a grid sweep's trials in order, and stores what each run sends.

    Attributes:
        stops_trials: Stop each trial once it has logged a record, as `early_terminate` does.
        resumes_trials: Send each trial's `run` command a second time, as a `resume` command.
        runs: By run id. `starts` has the number of records at each of the agent's starts.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.sweep_config = ""
        self.pending_commands = []
        self.stops_trials = False
        self.resumes_trials = False
        self.request_count = 0
        self.runs = defaultdict(
            lambda: {"config": {}, "history": [], "summary": {}, "starts": [], "exit_codes": []}
        )
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def resolve_query(self, query, variables):
        if "upsertSweep" in query:
            self.sweep_config = variables["config"]
            self.schedule_trials(yaml.safe_load(self.sweep_config))
            sweep = {"name": "sweep", "project": PROJECT}
            return {"upsertSweep": {"sweep": sweep, "configValidationWarnings": []}}
        if "createAgent" in query:
            return {"createAgent": {"agent": {"id": "agent"}}}
        if "agentHeartbeat" in query:
            commands = self.get_commands(json.loads(variables["runState"]))
            return {"agentHeartbeat": {"agent": {"id": "agent"}, "commands": json.dumps(commands)}}
        if "RunResumeStatus" in query:
            return {"model": PROJECT | {"bucket": self.get_resume_status(variables["name"])}}
        if "upsertBucket" in query:
            name = variables.get("name") or variables["id"]
            config = json.loads(variables.get("config") or "{}")
            self.runs[name]["config"] |= {key: entry["value"] for key, entry in config.items()}
            return {"upsertBucket": {"bucket": {"id": name, "name": name, "project": PROJECT}}}
        if re.search(r"\bsweep\(", query):
            sweep = {"id": "s", "name": "sweep", "config": self.sweep_config, "runs": {"edges": []}}
            return {"project": {"sweep": sweep}}
        if "createRunFiles" in query:
            files = [
                {"name": name, "uploadUrl": f"{self.url}/upload"} for name in variables["files"]
            ]
            return {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": files}}
        if "viewer" in query:
            user = {"id": "u", "entity": "team", "username": "user", "flags": "{}"}
            return {"viewer": user | {"teams": {"edges": []}}}
        return {}

    def schedule_trials(self, sweep):
        parameters = sweep["parameters"]
        for index, values in enumerate(product(*(p["values"] for p in parameters.values()))):
            arguments = {key: {"value": v} for key, v in zip(parameters, values, strict=True)}
            command = {"run_id": f"trial{index}", "program": sweep["program"], "args": arguments}
            types = ["run", "resume"] if self.resumes_trials else ["run"]
            self.pending_commands += [command | {"type": name} for name in types]

    def get_commands(self, running_ids):
        if running_ids:
            return [
                {"type": "stop", "run_id": run_id}
                for run_id in running_ids
                if self.stops_trials
                and len(self.runs[run_id]["history"]) > self.runs[run_id]["starts"][-1]
            ]
        if not self.pending_commands:
            return [{"type": "exit"}]
        command = self.pending_commands.pop(0)
        run = self.runs[command["run_id"]]
        run["starts"].append(len(run["history"]))
        return [command]

    def get_resume_status(self, run_id):
        if not (run_id in self.runs and (run := self.runs[run_id])["history"]):
            return None
        return {
            "id": run_id,
            "name": run_id,
            "config": json.dumps({key: {"value": value} for key, value in run["config"].items()}),
            "summaryMetrics": json.dumps(run["summary"]),
            "historyLineCount": len(run["history"]),
            "historyTail": json.dumps([json.dumps(run["history"][-1])]),
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "logLineCount": 0,
            "wandbConfig": '{"t": 1}',
        }

    def store_stream(self, name, message):
        run, files = self.runs[name], message.get("files", {})
        run["history"] += map(json.loads, files.get("wandb-history.jsonl", {}).get("content", []))
        for line in files.get("wandb-summary.json", {}).get("content", []):
            run["summary"] = json.loads(line)
        if "exitcode" in message:
            run["exit_codes"].append(message["exitcode"])


class RequestHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        self.server.request_count += 1
        reply = {}
        if self.path == "/graphql":
            message = json.loads(body)
            reply = {
                "data": self.server.resolve_query(message["query"], message.get("variables") or {})
            }
        elif self.path.endswith("/file_stream"):
            self.server.store_stream(self.path.split("/")[-2], json.loads(body))
        content = json.dumps(reply).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_PUT = do_POST

    def log_message(self, *_):
        pass
