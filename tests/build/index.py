"""A package index on this machine, which lends installed packages and records what it is asked for."""

import base64
import hashlib
import re
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import PackageNotFoundError, distribution


def normal(name):
    return re.sub(r"[-_.]+", "-", name).lower()


def write_wheel(folder, name, version, files):
    """Write a wheel with these files. One whose name is in capitals or ends in .txt is metadata."""
    stem = f"{normal(name).replace('-', '_')}-{version}"
    files = {
        "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        "WHEEL": "Wheel-Version: 1.0\nGenerator: tests\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    } | files
    path, record = folder / f"{stem}-py3-none-any.whl", ""
    with zipfile.ZipFile(path, "w") as wheel:
        for file, text in files.items():
            place = f"{stem}.dist-info/{file}" if file.isupper() or file.endswith(".txt") else file
            data = text.encode()
            wheel.writestr(place, data)
            digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
            record += f"{place},sha256={digest},{len(data)}\n"
        wheel.writestr(f"{stem}.dist-info/RECORD", f"{record}{stem}.dist-info/RECORD,,\n")
    return path


def lend(name, folder):
    """Write a wheel that adds an installed distribution to `sys.path`, which is far quicker than a copy."""
    found = distribution(name)
    (links := folder / normal(name)).mkdir()
    for file in found.files:
        # Distributions share a namespace package, so each lends only its own files of one.
        parts = file.parts if file.parts[0] == "rocm" else file.parts[:1]
        link = links.joinpath(*parts)
        if (
            parts[0] not in ("..", "__pycache__")
            and not parts[0].endswith(".dist-info")
            and not link.exists()
        ):
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(found.locate_file("/".join(parts)))
    files = {file: text for file in ("METADATA", "entry_points.txt") if (text := found.read_text(file))}
    return write_wheel(folder, name, found.version, files | {f"lent-{normal(name)}.pth": f"{links}\n"})


class Index(ThreadingHTTPServer):
    """Serves each distribution of the tests' own environment, and a decoy under our name."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/simple/"
        self.folder, self.asked, self._lock = folder, [], threading.Lock()
        decoy = {"gompute_py/__init__.py": "raise SystemExit('this came from the index')"}
        self._wheels = {"gompute-py": write_wheel(folder, "gompute-py", "99", decoy)}

    def wheel(self, name):
        with self._lock:
            self.asked.append(name)
            if name not in self._wheels:
                self._wheels[name] = lend(name, self.folder)
            return self._wheels[name]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        kind, _, name = self.path.strip("/").partition("/")
        try:
            if kind == "simple":
                wheel = self.server.wheel(normal(name)).name
                content, body = "text/html", f'<!DOCTYPE html><a href="/files/{wheel}">{wheel}</a>'.encode()
            else:
                content, body = "application/octet-stream", (self.server.folder / name).read_bytes()
        except (PackageNotFoundError, OSError):
            self.send_error(404)
            return b""
        self.send_response(200)
        self.send_header("Content-Type", content)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Cache-Control", "no-store")  # so that every look-up is recorded
        self.end_headers()
        return body

    def log_message(self, *arguments):
        pass
