"""How pip builds the wheel: as `make wheel` does, since maturin alone would not find libfabric."""

import subprocess
from pathlib import Path

SCRIPTS = Path(__file__).resolve().parents[2] / "scripts"


def build_wheel(
    wheel_directory: str,
    config_settings: dict[str, str] | None = None,
    metadata_directory: str | None = None,
) -> str:
    """`pip install --config-settings profile=dev` builds sooner, and what it builds is slower."""
    profile = (config_settings or {}).get("profile", "release")
    subprocess.run([SCRIPTS / "deps", "build"], check=True)
    command = [str(SCRIPTS / "wheel"), str(Path(wheel_directory).resolve()), "--profile", profile]
    return Path(subprocess.check_output(command, text=True).strip()).name
