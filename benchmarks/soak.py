"""Three minutes at twice the server's capacity, with one request in ten malformed, checking every answer."""

import asyncio
import json
import re
import time
from collections import Counter

import fmx
from benchmarks import load, subjects
from benchmarks.serving import fmx_server, pictures

SECONDS, CONNECTIONS = 180, 128


async def caller(port, bodies, expected, first, interval, tally):
    """Send on a fixed timetable, catching up after any slow answer."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    started = time.monotonic()
    for turn in range(int(SECONDS / interval)):
        await asyncio.sleep(started + (turn + first / CONNECTIONS) * interval - time.monotonic())
        if time.monotonic() > started + SECONDS:
            break
        number, malformed = (first + turn) % len(bodies), (first + turn) % 10 == 0
        body = bodies[number][: turn % 100] if malformed else bodies[number]
        writer.write(b"POST /predict HTTP/1.1\r\nHost: fmx\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
        head = await reader.readuntil(b"\r\n\r\n")
        answer = json.loads(await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1])))
        status = int(head[9:12])
        tally[status] += 1
        if status == 200:
            right = expected[number]
            tally["wrong"] += (
                malformed or answer["index"] != right.index or abs(answer["confidence"] - right.confidence) > 1e-4
            )
        else:
            tally["wrong"] += status == 400 and not malformed
    writer.close()


async def soak(process, port, bodies, expected, rate):
    tally, memory = Counter(), []
    callers = asyncio.gather(
        *(caller(port, bodies, expected, n, CONNECTIONS / rate, tally) for n in range(CONNECTIONS))
    )
    while not callers.done():
        await asyncio.wait([callers], timeout=60)
        memory.append(load.megabytes(process))
    await callers
    return tally, memory


def run(settings):
    # With a model this slow, the callers can offer twice its rate from the same cores.
    model, bodies = subjects.googlenet(settings), pictures(settings)
    expected = fmx.Classifier(model).predict(bodies)
    with load.server(fmx_server(model, "--max-queue", 32), bodies[0]) as (process, port):
        capacity = load.wrk(port, bodies, load.RAW, 8, 3, settings.work)[0]
        tally, memory = asyncio.run(soak(process, port, bodies, expected, 2 * capacity / 0.9))
    wrong = tally.pop("wrong", 0)
    return [
        {
            "Load": f"{tally.total() / SECONDS / capacity:.1f}x capacity",
            **{str(status): f"{tally.pop(status, 0):,}" for status in (200, 400, 503)},
            "Other statuses": tally.total(),
            "Wrong answers": wrong,
            "MB after 1 minute": round(memory[0]),
            "MB at the end": round(memory[-1]),
        }
    ]
