"""A stand-in for W&B's server on localhost: enough for runs, uploads and one grid of sweep trials."""

import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SWEEP = "sweep1"


class MockWandb(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []  # (path, all the request's bytes)
        self.runs = {}  # by id: what was said of it, and its `history`, `summary`, `exitcode` and `files`
        self.sweep_yaml = "{}"
        self.trials = []  # the parameters of those still to hand out
        self.handed_out = 0
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()

    def run(self, name):
        return self.runs.setdefault(name, {"history": [], "summary": {}, "files": {}})

    def config(self, name):
        return {key: entry["value"] for key, entry in json.loads(self.runs[name]["config"]).items()}

    def graphql(self, query, variables):
        if "upsertBucket" in query:
            return self.upsert(variables)
        if "createRunFiles" in query:
            return self.upload_urls(variables)
        if "createAgent" in query:
            return {"createAgent": {"agent": {"id": "agent1"}}}
        if "agentHeartbeat" in query:
            return {"agentHeartbeat": {"agent": {"id": "agent1"}, "commands": self.commands(variables)}}
        if "sweep(" in query:
            return {"project": {"sweep": {"name": SWEEP, "config": self.sweep_yaml, "runs": {"edges": []}}}}
        if "viewer" in query:
            viewer = {"id": "1", "entity": "team", "username": "team", "flags": "{}", "teams": {"edges": []}}
            return {"viewer": viewer}
        return {}

    def upsert(self, variables):
        name = variables.get("name") or variables["id"]
        run = self.run(name)
        run.update({key: value for key, value in variables.items() if value})
        project = {"id": "1", "name": run.get("project"), "entity": {"id": "1", "name": "team"}}
        bucket = {"id": name, "name": name, "project": project, "sweepName": run.get("sweep")}
        return {"upsertBucket": {"bucket": bucket, "inserted": True}}

    def upload_urls(self, variables):
        root = f"{self.url}/upload/{variables['run']}"
        files = [{"name": name, "uploadUrl": f"{root}/{name}"} for name in variables["files"]]
        return {"createRunFiles": {"runID": variables["run"], "uploadHeaders": [], "files": files}}

    def commands(self, variables):
        busy = json.loads(variables["runState"])
        if busy or not self.trials:
            return "[]"
        self.handed_out += 1
        arguments = {key: {"value": value} for key, value in self.trials.pop(0).items()}
        command = {"type": "run", "run_id": f"trial{self.handed_out}", "program": "", "args": arguments}
        return json.dumps([command])

    def stream(self, name, message):
        run, files = self.run(name), message.get("files", {})
        run["history"] += map(json.loads, files.get("wandb-history.jsonl", {}).get("content", []))
        for line in files.get("wandb-summary.json", {}).get("content", []):
            run["summary"] = json.loads(line)
        if message.get("complete"):
            run["exitcode"] = message.get("exitcode", 0)


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        self.server.requests.append((self.path, self.path.encode() + bytes(self.headers) + body))
        reply = {}
        if self.path == "/graphql":
            message = json.loads(body)
            reply = {"data": self.server.graphql(message["query"], message.get("variables") or {})}
        elif self.path.endswith("/file_stream"):
            self.server.stream(self.path.split("/")[-2], json.loads(body))
        elif self.path.startswith("/upload/"):
            _, _, name, file = self.path.split("/", 3)
            self.server.run(name)["files"][file] = body
        data = json.dumps(reply).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = do_PUT = answer

    def log_message(self, *_):
        pass
