"""A Debian arm64 root with fmx's device install, to run under qemu-aarch64. It needs Debian's apt, but not root."""

import os
import subprocess
import sys

_FEATURES = "fp asimd evtstrm crc32 cpuid"
# qemu's name for the core, its part number, and the features that it has.
BOARDS = {
    "Raspberry Pi 4": ("cortex-a72", "0xd08", _FEATURES),
    "Raspberry Pi 5": ("cortex-a76", "0xd0b", f"{_FEATURES} atomics fphp asimdhp asimdrdm lrcpc dcpop asimddp"),
}


def unpack_debian(root):
    """apt keeps its lists and its downloads in the new root, so the machine's own are left alone."""
    for folder in ("apt/lists/partial", "apt/archives/partial", "proc"):
        (root / folder).mkdir(parents=True)
    (root / "apt/status").touch()
    settings = {
        "APT::Architecture": "arm64",
        "APT::Architectures": "arm64",
        "APT::Sandbox::User": "root",
        "Dir::State": root / "apt",
        "Dir::State::status": root / "apt/status",
        "Dir::Cache": root / "apt",
    }
    apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())]
    subprocess.run([*apt, "update"], check=True)
    subprocess.run(
        [*apt, "install", "-y", "--download-only", "--no-install-recommends", "python3", "libstdc++6"], check=True
    )
    for package in (root / "apt/archives").glob("*.deb"):
        subprocess.run(["dpkg", "-x", package, root], check=True)
    if not (root / "lib").exists():
        (root / "lib").symlink_to("usr/lib")


def install(root, requirement):
    version = next((root / "usr/bin").glob("python3.*[0-9]")).name.removeprefix("python")
    platforms = [f"--platform=manylinux_2_{minor}_aarch64" for minor in range(17, 37)]
    options = ["-q", "--target", root / "site", "--only-binary=:all:", f"--python-version={version}", *platforms]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *options, "--platform=manylinux2014_aarch64", requirement], check=True
    )


def run_python(root, board, *arguments):
    """ONNX Runtime reads /proc/cpuinfo, and qemu would show it the host's."""
    core, part, features = BOARDS[board]
    entry = f"Features\t: {features}\nCPU implementer\t: 0x41\nCPU architecture: 8\nCPU variant\t: 0x0\n"
    entry += f"CPU part\t: {part}\nCPU revision\t: 1\n\n"
    (root / "proc/cpuinfo").write_text("".join(f"processor\t: {n}\n{entry}" for n in range(os.cpu_count())))
    command = ["qemu-aarch64", "-cpu", core, "-L", root, root / "usr/bin/python3", *map(str, arguments)]
    environment = {"PYTHONPATH": str(root / "site"), "PYTHONHOME": str(root / "usr"), "PATH": os.environ["PATH"]}
    return subprocess.run(command, env=environment, capture_output=True, text=True)
