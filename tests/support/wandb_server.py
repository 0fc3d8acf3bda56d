"""A stand-in for the W&B service on loopback, written from the requests in the SDK's source.

Where that source does not say what the service does, it takes the harshest reading: a writer's
config and summary replace those that were there.
"""

import base64
import gzip
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

KEY = "made0up" + "0" * 33
ENTITY, PROJECT = "team", "tests"
TARGET = f"{ENTITY}/{PROJECT}"


@dataclass
class Run:
    name: str | None = None
    config: dict = field(default_factory=dict)
    summary: dict = field(default_factory=dict)
    lines: dict = field(default_factory=dict)  # (file, shared writer, offset) to line
    exit_codes: list = field(default_factory=list)
    files: dict = field(default_factory=dict)

    def streamed(self, file):
        return [line for (name, _, _), line in list(self.lines.items()) if name == file]

    @property
    def history(self):
        return [json.loads(line) for line in self.streamed("wandb-history.jsonl")]

    def column(self, *keys):
        rows = [row for row in self.history if keys[-1] in row]
        return [row[keys[0]] if len(keys) == 1 else tuple(map(row.get, keys)) for row in rows]


class WandbServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs = {}
        self.strays = []  # requests that the stand-in does not know, such as telemetry
        self.uploads = []
        self.down = False
        self.loses_replies = False  # to streamed history, which it keeps all the same
        self.uploads_left = float("inf")
        self.silent = False
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients are killed on purpose."""

    def run(self, run_id):
        return self.runs.get((ENTITY, PROJECT, run_id))

    def environment(self, home):
        """What keeps the SDK to this server, and out of the real home."""
        return {
            "HOME": str(home),
            "NETRC": str(home / "netrc"),
            "WANDB_BASE_URL": self.url,
            "WANDB_API_KEY": KEY,
            "WANDB_ERROR_REPORTING": "false",
            "WANDB_X_DISABLE_STATS": "true",
            "WANDB_X_DISABLE_META": "true",
            "WANDB_X_DISABLE_MACHINE_INFO": "true",
            "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL": self.url,
        }

    def answer(self, operation, given):
        path = given.get("entity"), given.get("project"), given.get("name") or given.get("run")
        run = self.runs.get(path)
        project = {"id": "p", "name": path[1], "entity": {"id": "e", "name": path[0]}}
        match operation:
            case "Viewer" | "GetDefaultEntity":
                teams = {"edges": []}
                return {"viewer": {"id": "v", "entity": ENTITY, "flags": "{}", "teams": teams}}
            case "ServerFeaturesQuery":
                return {"serverInfo": {"features": []}}
            case "RunStoppedStatus":
                return {"project": {"run": {"stopped": False}}}
            case "RunResumeStatus":
                return {"model": project | {"bucket": run and _described(path, run)}}
            case "UpsertBucket":
                new = run is None
                run = self.runs.setdefault(path, Run())
                run.name = given.get("displayName") or run.name
                run.config = json.loads(given["config"]) if given.get("config") else run.config
                bucket = _described(path, run) | {"project": project}
                return {"upsertBucket": {"bucket": bucket, "inserted": new}}
            case "Run":
                return {"project": {"run": run and _described(path, run)}}
            case "RunSampledHistory":
                [keys] = (json.loads(spec)["keys"] for spec in given["specs"])
                rows = [row | {"_step": step} for step, row in enumerate(run.history)]
                rows = [{k: row[k] for k in keys} for row in rows if row.keys() >= set(keys)]
                return {"project": {"run": {"sampledHistory": [rows]}}}
            case "CreateRunFiles":
                run.files = dict.fromkeys(given["files"], b"") | run.files
                files = [{"name": n, "uploadUrl": self._address(path, n)} for n in given["files"]]
                return {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": files}}
            case "RunFiles":
                return {"project": {"internalId": "p", "run": self._page(path, run, given)}}
            case "deleteFiles":
                for address in given["files"]:
                    run, name = self.file_at(address.removeprefix(self.url))
                    run.files.pop(name, None)
                return {"deleteFiles": {"success": True}}
        self.strays.append(operation)
        return None

    def file_at(self, address):
        *path, name = map(unquote, address.split("/", 5)[2:])
        return self.runs[tuple(path)], name

    def _address(self, path, name):
        return f"{self.url}/storage/{quote('/'.join([*path, name]))}"

    def _page(self, path, run, given):
        like = "".join({"%": ".*", "_": "."}.get(c, re.escape(c)) for c in given["pattern"] or "%")
        names = given["fileNames"] or sorted(n for n in list(run.files) if re.fullmatch(like, n))
        start = int(given.get("fileCursor") or 0)
        end = start + given.get("fileLimit", 50)
        edges = []
        for number, name in enumerate(names[start:end], start + 1):
            address = self._address(path, name)
            size = len(run.files.get(name, b""))
            node = {"id": address, "name": name, "url": address, "sizeBytes": size}
            edges.append({"node": node | {"directUrl": address}, "cursor": str(number)})
        more = {"endCursor": str(end), "hasNextPage": end < len(names)}
        return {"fileCount": len(names), "files": {"edges": edges, "pageInfo": more}}


def _described(path, run):
    history = run.streamed("wandb-history.jsonl")
    return {
        "id": "/".join(path),
        "projectId": 1,
        "name": path[2],
        "displayName": run.name,
        "state": "running",
        "config": json.dumps(run.config),
        "summaryMetrics": json.dumps(run.summary),
        "historyLineCount": len(history),
        "logLineCount": len(run.streamed("output.log")),
        "eventsLineCount": 0,
        "historyTail": json.dumps(history[-1:]),
        "eventsTail": "[]",
        "tags": [],
        "wandbConfig": json.dumps(run.config.get("_wandb", {}).get("value", {})),
    }


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _serve(self):
        server = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        expected = "Basic " + base64.b64encode(f"api:{KEY}".encode()).decode()
        if server.silent:
            server.closing.wait()
        elif server.down:
            self._reply(503, b"")
        elif self.path.startswith("/storage/"):
            self._store(body)
        elif self.headers.get("Authorization") != expected:
            self._reply(401, {"errors": [{"message": "user is not logged in"}]})
        elif self.path == "/graphql":
            self._query(json.loads(body))
        elif self.path.endswith("/file_stream"):
            self._stream(json.loads(body))
        else:
            server.strays.append(self.path)
            self._reply(404, b"")

    do_GET = do_POST = do_PUT = _serve

    def _query(self, request):
        operation = re.search(r"(?:query|mutation) (\w+)", request["query"])[1]
        given = request.get("variables") or {}
        if given.get("entity", ENTITY) != ENTITY:
            self._reply(403, {"errors": [{"message": "permission denied"}]})
        else:
            self._reply(200, {"data": self.server.answer(operation, given)})

    def _stream(self, request):
        run = self.server.runs[tuple(self.path.split("/")[2:5])]
        # Writers that are not shared have one set of offsets, and so overwrite each other.
        writer = self.headers.get("X-WANDB-ASYNC-CLIENT-ID")
        files = request.get("files") or {}
        for file, chunk in files.items():
            for offset, line in enumerate(chunk["content"], chunk["offset"]):
                if file == "wandb-summary.json":
                    run.summary = json.loads(line)
                else:
                    run.lines[file, writer, offset] = line
        if request.get("complete"):
            run.exit_codes.append(request.get("exitcode"))
        lost = self.server.loses_replies and "wandb-history.jsonl" in files
        self._reply(503 if lost else 200, {"exitcode": None, "limits": {}})

    def _store(self, body):
        run, name = self.server.file_at(self.path)
        if self.command == "PUT" and self.server.uploads_left <= 0:
            self._reply(503, b"")
        elif self.command == "PUT":
            self.server.uploads_left -= 1
            run.files[name] = body
            self.server.uploads.append((name, len(body)))
            self._reply(200, b"")
        elif name not in run.files:
            self._reply(404, b"")
        elif span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            self._reply(206, run.files[name][int(span[1]) : int(span[2]) + 1])
        else:
            self._reply(200, run.files[name])

    def _reply(self, status, content):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)
