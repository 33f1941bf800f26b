"""The part of Cloud Storage's JSON API that gcsfs, TensorStore and Orbax use, in memory, on loopback.

It has flat names, whole objects, generations and their preconditions, and one bucket.
"""

import base64
import email
import hashlib
import http.server
import itertools
import json
import re
import threading
import urllib.parse

import google_crc32c

NAME = "shelf"


class Bucket(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.objects, self.uploads = {}, {}
        self.generations, self.lock = itertools.count(1), threading.Lock()
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    @property
    def environment(self):
        """Sends every client here, and keeps each from asking a metadata server for credentials."""
        return (
            {
                "STORAGE_EMULATOR_HOST": self.url,
                "TENSORSTORE_GCS_HTTP_URL": self.url,
                "TENSORSTORE_GCS_HTTP_VERSION": "1.1",
                "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
                "NO_GCE_CHECK": "true",
                "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # It asks for the bucket's kind over gRPC.
            }
            | dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"), self.url[7:])
        )

    def put(self, name, data):
        self.objects[name] = data, next(self.generations)

    def under(self, folder):
        """Like `runs.contents`."""
        found = {name: data for name, (data, _) in self.objects.copy().items() if not name.endswith("/")}
        return {name[len(folder) + 1 :]: found[name] for name in found if name.startswith(f"{folder}/")}

    def describe(self, name):
        data, generation = self.objects[name]
        return {
            "kind": "storage#object",
            "bucket": NAME,
            "name": name,
            "size": str(len(data)),
            "generation": str(generation),
            "metageneration": "1",
            "crc32c": base64.b64encode(google_crc32c.Checksum(data).digest()).decode(),
            "md5Hash": base64.b64encode(hashlib.md5(data).digest()).decode(),
        } | dict.fromkeys(("timeCreated", "updated"), "2026-01-01T00:00:00.000Z")


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def answer(self):
        url = urllib.parse.urlsplit(self.path)
        self.query = dict(urllib.parse.parse_qsl(url.query))
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            status, body, headers = self.route(url.path)
        if status >= 400:
            body = {"error": {"code": status, "message": self.responses[status][0]}}
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        self.send_response(status)
        for name, value in {
            "Content-Type": "application/json",
            "Content-Length": len(body),
            **headers,
        }.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = do_PUT = do_DELETE = answer

    def route(self, path):
        found = re.fullmatch(r"(/upload|/download)?/storage/v1/b/([^/]+)(/o)?(?:/(.*))?", path)
        if not found or found[2] != NAME:
            return 403 if found and found[2] == "forbidden" else 404, b"", {}
        if found[1] == "/upload":
            return self.upload()
        if not found[3]:
            return 200, {"kind": "storage#bucket", "name": NAME}, {}
        return self.one(urllib.parse.unquote(found[4])) if found[4] else self.listing()

    def unmet_condition(self, name):
        generation = str(self.server.objects.get(name, (None, 0))[1])
        if self.query.get("ifGenerationMatch", generation) != generation:
            return 412
        return 304 if self.query.get("ifGenerationNotMatch") == generation else None

    def one(self, name):
        if name not in self.server.objects:
            return 404, b"", {}
        if status := self.unmet_condition(name):
            return status, b"", {}
        if self.command == "DELETE":
            del self.server.objects[name]
            return 204, b"", {}
        if self.query.get("alt") != "media":
            return 200, self.server.describe(name), {}
        data, generation = self.server.objects[name]
        if not (span := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))):
            return 200, data, {"x-goog-generation": generation}
        start = int(span[1]) if span[1] else max(len(data) - int(span[2]), 0)
        part = data[start : int(span[2]) + 1 if span[1] and span[2] else None]
        place = f"bytes {start}-{start + len(part) - 1}/{len(data)}"
        return 206 if part else 416, part, {"x-goog-generation": generation, "Content-Range": place}

    def listing(self):
        prefix, items, folders = self.query.get("prefix", ""), [], set()
        for name in sorted(self.server.objects):
            if name.startswith(prefix) and self.query.get("startOffset", "") <= name < self.query.get(
                "endOffset", "~"
            ):
                folder, slash, _ = name[len(prefix) :].partition("/")
                if slash and "delimiter" in self.query:
                    folders.add(f"{prefix}{folder}/")
                else:
                    items.append(self.server.describe(name))
        lists = {"items": items, "prefixes": sorted(folders)}
        return 200, {"kind": "storage#objects"} | {key: found for key, found in lists.items() if found}, {}

    def upload(self):
        name, data, uploads = self.query.get("name"), self.body, self.server.uploads
        if number := self.query.get("upload_id"):
            name, data = uploads[number] = uploads[number][0], uploads[number][1] + data
            if self.headers.get("Content-Range", "").endswith("*"):
                return 308, b"", {"Range": f"bytes=0-{len(data) - 1}"}
        elif self.query["uploadType"] == "resumable":
            uploads[number := str(len(uploads))] = name or json.loads(data)["name"], b""
            return (
                200,
                b"",
                {"Location": f"{self.server.url}/upload/storage/v1/b/{NAME}/o?upload_id={number}"},
            )
        elif self.query["uploadType"] == "multipart":
            heading = f"Content-Type: {self.headers['Content-Type']}\n\n".encode()
            about, content = email.message_from_bytes(heading + data).get_payload()
            name, data = json.loads(about.get_payload())["name"], content.get_payload(decode=True)
        if status := self.unmet_condition(name):
            return status, b"", {}
        self.server.put(name, data)
        return 200, self.server.describe(name), {}

    def log_message(self, *_):
        pass
