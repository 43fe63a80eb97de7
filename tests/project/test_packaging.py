import shutil
import subprocess
import sys

import pytest
from lab import HERE


@pytest.mark.slow
def test_an_install_from_a_git_url_works_outside_the_checkout(tmp_path):
    source, target = tmp_path / "source", tmp_path / "site-packages"
    shutil.copytree(HERE.parent / "interruptible_kernel", source / "interruptible_kernel")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(HERE.parent / name, source)
    for arguments in ("init -q", "add .", "-c user.name=test -c user.email=test@example.invalid commit -qm Test"):
        subprocess.run(["git", *arguments.split()], cwd=source, check=True)
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", target, f"git+{source.as_uri()}"]
    subprocess.run(install, check=True, capture_output=True)
    code = f"""
import sys; sys.path.insert(0, {str(target)!r})
import IPython, interruptible_kernel as ik
shell = IPython.InteractiveShell.instance()
shell.run_line_magic("load_ext", "interruptible_kernel")
shell.run_cell_magic("train", "", "for step in range(3): pass")
print(ik.__file__)
"""
    said = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout
    assert "Finished 3 steps" in said
    assert str(target) in said
