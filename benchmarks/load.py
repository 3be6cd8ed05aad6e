"""Starting a server on loopback, and loading it with wrk for a set time."""

import contextlib
import os
import signal
import socket
import subprocess
import time
import urllib.request

import psutil

SCRIPT = """
local requests, turn = {}, 0
function init(args)
  for n = 2, #args do
    local file = io.open(args[n], "rb")
    local body = file:read("*a")
    file:close()  -- wrk ignores sockets whose descriptors are high
    table.insert(requests, wrk.format("POST", "/predict", {["Content-Type"] = args[1]}, body))
  end
end
function request() turn = turn % #requests + 1; return requests[turn] end
function done(summary, latency)
  local failed = summary.errors.status + summary.errors.read + summary.errors.write + summary.errors.timeout
  print(summary.requests / summary.duration * 1e6, latency:percentile(99) / 1000, failed)
end
"""
RAW, FORM = "application/octet-stream", "multipart/form-data; boundary=edge"


def as_form(body):
    return (
        b'--edge\r\nContent-Disposition: form-data; name="request"; filename="a.png"\r\n\r\n%b\r\n--edge--\r\n' % body
    )


@contextlib.contextmanager
def server(command, body, content_type=RAW):
    """Run `command` with a free port appended, and yield the process and the port once it answers."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    process = subprocess.Popen([*map(str, command), str(port)], stdout=subprocess.DEVNULL, start_new_session=True)
    try:
        request = urllib.request.Request(f"http://127.0.0.1:{port}/predict", body, {"Content-Type": content_type})
        for _ in range(240):
            with contextlib.suppress(OSError), urllib.request.urlopen(request, timeout=5):
                break
            time.sleep(0.25)
        else:
            raise RuntimeError(f"{command} does not answer")
        yield process, port
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def wrk(port, bodies, content_type, connections, seconds, work):
    """Return requests per second and p99 in milliseconds."""
    (work / "load.lua").write_text(SCRIPT)
    paths = [work / f"body-{number}" for number in range(len(bodies))]
    for path, body in zip(paths, bodies, strict=True):
        path.write_bytes(body)
    command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "-s", work / "load.lua", f"http://127.0.0.1:{port}"]
    output = subprocess.run([*command, "--", content_type, *paths], check=True, capture_output=True, text=True).stdout
    rate, p99, failed = map(float, output.splitlines()[-1].split())
    if failed:
        raise RuntimeError(f"{failed:g} requests failed")
    return rate, p99


def megabytes(process):
    """Of a server's processes together, with shared pages counted once."""
    parent = psutil.Process(process.pid)
    return sum(each.memory_full_info().pss for each in (parent, *parent.children(recursive=True))) / 1e6
