"""The latency of `mixdet detect` on an MJPEG stream at twice the rate that the model can process.

A frame's latency runs from the time that it is due at the server to the time that its CSV row is
read from the command's standard output, so it includes any backlog in the socket.

    python benchmarks/stream_lag.py [--model voc2007-hog] [--seconds 60] [--cores 1]
"""

import argparse
import csv
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import cv2
import numpy as np
from timing import print_table

import mixdet
from mixdet.data.conveyor import Conveyor

FRAME_SIZE = (640, 320)
PART_HEADER = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n"


class MjpegHandler(BaseHTTPRequestHandler):
    """Sends `server.frame_count` frames at `server.frame_rate`, and ends the stream normally."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        self.server.start_time = time.monotonic()
        for index in range(self.server.frame_count):
            due_time = self.server.start_time + index / self.server.frame_rate
            time.sleep(max(due_time - time.monotonic(), 0))
            jpeg = self.server.jpegs[index % len(self.server.jpegs)]
            part = PART_HEADER % len(jpeg) + jpeg + b"\r\n"
            self.wfile.write(b"%x\r\n%s\r\n" % (len(part), part))
        self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *_):
        pass


def measure_frame_rate(model, images, cores):
    """Return the frames per second that `model` processes on `cores` threads, after a warm-up."""
    detector = mixdet.Detector.load(model)
    detector.detect(images[0])
    start_time = time.monotonic()
    list(detector.detect_many(images, -np.inf, cores=cores, max_detections=1))
    return len(images) / (time.monotonic() - start_time)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="voc2007-hog")
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--cores", type=int, default=1)
    options = parser.parse_args()

    conveyor = Conveyor(20, seed=0)
    images = [cv2.resize(conveyor.render_frame(i).image, FRAME_SIZE) for i in range(40, 70)]
    with HTTPServer(("127.0.0.1", 0), MjpegHandler) as server:
        server.jpegs = [cv2.imencode(".jpg", image[:, :, ::-1])[1].tobytes() for image in images]
        server.frame_rate = 2 * measure_frame_rate(options.model, images, options.cores)
        server.frame_count = round(options.seconds * server.frame_rate)
        threading.Thread(target=server.handle_request, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/"
        command = [sys.executable, "-m", "mixdet", "detect", options.model, url]
        command += ["--threshold=-inf", "--max-detections=1", f"--cores={options.cores}"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            arrivals = {
                int(row["frame"]): time.monotonic() for row in csv.DictReader(process.stdout)
            }
    if process.returncode:
        raise SystemExit(f"failed: {command}")

    latencies = [t - server.start_time - i / server.frame_rate for i, t in arrivals.items()]
    counts = [server.frame_count, len(latencies)]
    print_table(
        ["frames/s", "sent", "processed", "median s", "99th percentile s", "maximum s", "first s"],
        [[server.frame_rate, *counts, *np.percentile(latencies, [50, 99, 100]), latencies[0]]],
    )


if __name__ == "__main__":
    main()
