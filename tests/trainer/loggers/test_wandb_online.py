"""W&B's real client, resuming against as much of a server as it needs for that."""

import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

PROJECT = {"id": "p", "name": "anyrank", "entity": {"id": "e", "name": "me"}}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        is_packed = self.headers["Content-Encoding"] == "gzip"
        request = json.loads(gzip.decompress(body) if is_packed else body)
        if history := request.get("files", {}).get("wandb-history.jsonl"):
            self.server.rows[history["offset"] :] = history["content"]
        data = self.answer(request.get("query", ""), request.get("variables") or {})
        reply = json.dumps({"data": data}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def answer(self, query, variables):
        rows = self.server.rows
        run = {"id": "r", "name": variables.get("name"), "historyLineCount": len(rows)}
        if "upsertBucket" in query:
            self.server.run_ids.add(run["name"])
            return {"upsertBucket": {"bucket": {**run, "project": PROJECT}}}
        if "RunResumeStatus" in query:
            run |= {"historyTail": json.dumps(rows[-1:]), "eventsTail": "[]", "config": "{}"}
            run |= {"logLineCount": 0, "eventsLineCount": 0, "wandbConfig": '{"t": 1}'}
            stored = {**run, "summaryMetrics": rows[-1]} if rows else None
            return {"model": {**PROJECT, "bucket": stored}}
        if "createRunFiles" in query:
            return {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": []}}
        return {"viewer": {"id": "u", "entity": "me", "flags": "{}", "teams": {"edges": []}}}


@pytest.fixture
def server(monkeypatch, clients_stay_on_loopback):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.rows, server.run_ids = [], set()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        yield server
        server.shutdown()


@pytest.mark.slow
def test_a_resumed_run_sends_just_the_rows_that_the_server_lacks(server, open_logger):
    def attempt(start_step, steps):
        overrides = "logger=wandb", "logger.wandb.close_timeout_s=60"
        logger = open_logger(*overrides, start_step=start_step)
        for step in steps:
            logger.log(step, {"train/loss": step / 2})
        logger.close()

    attempt(0, [1, 2, 3, 4])
    del server.rows[3]  # As if a kill had come before the client could upload it.
    attempt(2, [3, 4, 5])
    stored = [(row["step"], row["train/loss"]) for row in map(json.loads, server.rows)]
    assert stored == [(step, step / 2) for step in range(1, 6)]
    assert len(server.run_ids - {None}) == 1
