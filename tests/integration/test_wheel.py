import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_wheel_contains_every_source_file(tmp_path):
    checkout, ignore = tmp_path / "checkout", shutil.ignore_patterns(".*", "build", "__pycache__", "*.egg-info")
    shutil.copytree(ROOT, checkout, symlinks=True, ignore=ignore)
    subprocess.run([sys.executable, "-m", "uv", "build", "--quiet", "--out-dir", tmp_path, checkout], check=True)
    packaged_names = zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist()
    source = checkout / "src"
    expected = {path for path in source.glob("nextpick/**/*", recurse_symlinks=True) if path.is_file()}
    assert source / "nextpick/streams/worker/main.py" in expected
    assert {source / name for name in packaged_names if name.startswith("nextpick/")} == expected
