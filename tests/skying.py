"""The real SkyPilot, with a scratch home, in a network namespace that has only loopback.

Run as a program, this is its one cloud: a catalogue, and Lambda's API with no machine to spare.
"""

import json
import os
import subprocess
import sys
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

PORT = 8099
VMS = """\
InstanceType,AcceleratorName,AcceleratorCount,vCPUs,MemoryGiB,Price,Region,GpuInfo,SpotPrice
gpu_1x_a10,A10,1.0,30,200,0.90,us-east-1,,
gpu_1x_a10,A10,1.0,30,200,0.60,us-west-1,,
gpu_1x_v100,V100,1.0,30,200,0.0,us-west-1,,
"""
GPUS = "AcceleratorName,Clouds\nA10,['Lambda']\nV100,['Lambda']\n"
ANSWERS = {
    "vms.csv": VMS,
    "accelerators.csv": GPUS,
    "metadata.csv": "GPU,MemoryGB,Manufacturer\nA10,24,NVIDIA\nV100,16,NVIDIA\n",
    "terminate": json.dumps({"data": {"terminated_instances": []}}),
    "instance-types": json.dumps({"data": {"gpu_1x_a10": {"regions_with_capacity_available": []}}}),
}
SSH = """#!/bin/sh
while [ "$1" != -- ]; do [ "$1" = -F ] && entry=$2; shift; done
grep -q "^Host $2$" "$entry" && cd "$CLOUD_FOLDER/machines/$2" || exit 255
[ -e "$CLOUD_FOLDER/fail-ssh" ] && { echo "Connection timed out" >&2; exit 255; }
HOME=$PWD exec sh -c "$3"
"""
FENCE = """
import os, sys

def fence(event, given):
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = given[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(given[1], tuple):
        host = given[1][0]
    else:
        return
    if host not in (None, "", "0.0.0.0", "127.0.0.1", "::1", "localhost", os.uname().nodename):
        with open(os.environ["CLOUD_STRAYS"], "a") as strays:
            print(host, file=strays)
        raise OSError(f"{host} is not the stand-in")

sys.addaudithook(fence)
"""
"""It stops a call to any other host before it is made, and `running` then fails the test."""
_CARL = """
from carl.cli.entry import main
from carl.train.compute.sky.target import Sky
Sky.poll_seconds = 1
main()
"""


class _Cloud(BaseHTTPRequestHandler):
    def serve(self):
        body = ANSWERS.get(self.path.rpartition("/")[2], '{"data": []}').encode()
        self.send_response(200)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_POST = serve


def with_stand_in(real, folder):
    """A Python that has all of `real`'s packages, and imports sky_cloud.py as it starts."""
    subprocess.run([real, "-m", "venv", "--without-pip", folder], check=True)
    (theirs,) = Path(real).parent.parent.glob("lib/python3*/site-packages")
    (ours,) = folder.glob("lib/python3*/site-packages")
    (metadata,) = theirs.glob("skypilot-*.dist-info")
    (ours / metadata.name).symlink_to(metadata)
    (ours / "sky_cloud.py").symlink_to(Path(__file__).with_name("sky_cloud.py"))
    (ours / "sky_fence.py").write_text(FENCE)
    (ours / "sky_cloud.pth").write_text(f"{theirs}\nimport sky_fence, sky_cloud\n")
    return folder / "bin" / "python"


def _network_of(pid):
    return Path(f"/proc/{pid}/ns/net").readlink()


class Cloud:
    def __init__(self, folder, python):
        from tests.loopback import Namespace

        self.folder, self.home = folder, folder / "home"
        files = {
            "home/.sky/config.yaml": "allowed_clouds: [lambda]\n",
            "home/.lambda_cloud/lambda_keys": "api_key = standin\n",
            "bin/ssh": SSH,
            # SkyPilot only asks for its version.
            "bin/rsync": "#!/bin/sh\n",
        }
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
        for program in (folder / "bin").iterdir():
            program.chmod(0o755)
        (folder / "machines").mkdir()
        self.variables = {
            "HOME": str(self.home),
            "PATH": f"{folder / 'bin'}:/usr/bin:/bin",
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
            # SkyPilot has pip build a wheel of it, for the machine.
            "PIP_NO_INDEX": "1",
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
            "CARL_SKYPILOT_PYTHON": str(python),
            "CLOUD_URL": f"http://127.0.0.1:{PORT}",
            "CLOUD_FOLDER": str(folder),
            "CLOUD_STRAYS": str(folder / "strays"),
            "CLOUD_PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin",
        }
        self._namespace = Namespace()
        self._network = _network_of(self._namespace.pid)
        self._server = self.start(sys.executable, "-I", __file__, stderr=subprocess.DEVNULL)
        assert self._server.stdout.readline() == "serving\n"

    def start(self, *command, stderr=subprocess.PIPE):
        ours = {key: it for key, it in os.environ.items() if key.startswith(("CARL_", "PYTHON_"))}
        return subprocess.Popen(
            self._namespace.inside(*command),
            env=ours | self.variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
        )

    def spawn(self, *words):
        return self.start(sys.executable, "-P", "-c", _CARL, *words)

    def carl(self, *words):
        return self.finish(self.spawn(*words))

    @staticmethod
    def finish(process):
        from tests.conftest import Finished

        out, err = process.communicate(timeout=900)
        return Finished(process.returncode, out, err)

    def machines(self):
        """Those that are being billed."""
        return sorted((self.folder / "machines").iterdir())

    def close(self):
        """Ends what was started in our namespace, SkyPilot's own server among it."""
        import psutil

        assert self._network != _network_of("self")
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if _network_of(process.pid) == self._network:
                    process.kill()
        self._server.communicate()
        self._namespace.close()


@contextmanager
def running(folder, python):
    cloud = Cloud(folder, python)
    try:
        yield cloud
    finally:
        cloud.close()
    assert not (strays := folder / "strays").exists(), strays.read_text()


if __name__ == "__main__":
    with ThreadingHTTPServer(("127.0.0.1", PORT), _Cloud) as server:
        print("serving", flush=True)
        server.serve_forever()
