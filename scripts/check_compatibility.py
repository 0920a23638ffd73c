#!/usr/bin/env python3
"""Checks that programs written for the last release still work with the working tree's crates.

`api` compares the public API of gpulanes and gpulanes-onnx with cargo-semver-checks, which it
installs into the target folder. `programs` builds the release's program and examples, unchanged,
against the working tree, and runs them on the CPU device. It needs the onnx package.
The release is the commit in .ci/released-commit.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from typing import Any

from released_programs import run_programs
from rustdoc_json import inline

ROOT = Path(__file__).resolve().parent.parent
# The checkout's own target folder, so that dependencies are not compiled again.
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).resolve()
FOLDER = TARGET / "compatibility"
# It must know the JSON format of the installed rustdoc, so a new Rust may need a new version.
SEMVER_CHECKS = "0.51.0"
PUBLIC, INTERNAL = ["gpulanes", "gpulanes-onnx"], ["gpulanes-device", "gpulanes-pool"]


def released_sources() -> Path:
    commit = (ROOT / ".ci/released-commit").read_text(encoding="utf-8").strip()
    archive = subprocess.run(
        ["git", "-C", ROOT, "archive", commit], capture_output=True, check=False
    )
    if archive.returncode != 0:
        sys.exit(
            f"error: this checkout lacks the released commit {commit}, which the check compares "
            "with. In a shallow clone, run `git fetch --unshallow`.\n"
            f"git said: {archive.stderr.decode(errors='replace').strip()}"
        )
    # The files get the commit's time, so unpacking them again makes Cargo rebuild nothing.
    sources = FOLDER / commit
    sources.mkdir(parents=True, exist_ok=True)
    subprocess.run(["tar", "-x", "-C", sources], input=archive.stdout, check=True)
    return sources


def manifest(folder: Path) -> dict[str, Any]:
    return tomllib.loads((folder / "Cargo.toml").read_text(encoding="utf-8"))


def toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{toml(key)} = {toml(part)}" for key, part in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False)


def programs(release: Path) -> dict[str, Path]:
    """The main file of the release's program and of each of its examples."""
    found = {"gpulanes": release / "cli/src/main.rs"}
    found |= {path.stem: path for path in release.glob("*/examples/*.rs")}
    found |= {path.parent.name: path for path in release.glob("*/examples/*/main.rs")}
    return dict(sorted(found.items()))


def programs_package(release: Path) -> dict[str, Any]:
    """The manifest of a package whose examples are the release's programs, as a user has them."""
    workspace = manifest(release)["workspace"]
    wanted = list(manifest(release / "cli")["dependencies"].items())
    for crate in ("runtime", "onnx"):
        wanted += manifest(release / crate)["dev-dependencies"].items()
    dependencies: dict[str, dict[str, Any]] = {}
    for crate, use in wanted:
        shared = workspace["dependencies"][crate]
        shared = {"version": shared} if isinstance(shared, str) else shared
        entry = dependencies.setdefault(crate, dict(shared))
        entry["features"] = entry.get("features", []) + use.get("features", [])
    package = {key: workspace["package"][key] for key in ("version", "edition")}
    return {
        "package": {"name": "released"} | package,
        "dependencies": dependencies | {crate: {"workspace": True} for crate in PUBLIC},
        "example": [
            {"name": f"released-{n}", "path": str(p)} for n, p in programs(release).items()
        ],
    }


def write_manifest(folder: Path, tables: dict[str, Any]) -> None:
    folder.mkdir(parents=True)
    text = "".join(f"{key} = {toml(table)}\n" for key, table in tables.items())
    (folder / "Cargo.toml").write_text(text, encoding="utf-8")


def cargo(workspace: Path, *arguments: str, **variables: str) -> None:
    variables |= {"CARGO_TARGET_DIR": str(TARGET)}
    subprocess.run(["cargo", *arguments], cwd=workspace, env=os.environ | variables, check=True)


def check_programs(release: Path) -> None:
    """Builds in a workspace of links to the working tree's packages, with one package more.

    Its layout, profiles and features are those of `cargo test`, so Cargo reuses those libraries.
    """
    workspace, tables = FOLDER / "workspace", manifest(ROOT)
    members = tables["workspace"]["members"]
    tables["workspace"]["members"] = [*members, "released"]
    shutil.rmtree(workspace, ignore_errors=True)
    write_manifest(workspace, tables)
    write_manifest(workspace / "released", programs_package(release))
    shutil.copy(ROOT / "Cargo.lock", workspace)
    for folder in {Path(member).parts[0] for member in members}:
        (workspace / folder).symlink_to(ROOT / folder)
    # The work is in the libraries, so optimising the programs would only lengthen the build.
    unoptimised = "--config=profile.dev.package.released.opt-level=0"
    cargo(workspace, "build", "--workspace", "--example=released-*", unoptimised)
    run_programs({name: TARGET / f"debug/examples/released-{name}" for name in programs(release)})


def describe_api(workspace: Path, label: str, **variables: str) -> None:
    """Writes rustdoc's JSON of each public crate, with its re-exports, to LABEL-CRATE.json."""
    # JSON output is unstable in rustdoc. Only rustdoc gets the variable that allows it, because
    # build scripts watch that variable and would have their crates compiled again.
    rustdoc = FOLDER / "rustdoc"
    rustdoc.write_text('#!/bin/sh\nRUSTC_BOOTSTRAP=1 exec rustdoc "$@"\n', encoding="utf-8")
    rustdoc.chmod(0o755)
    flags = "-Zunstable-options --output-format=json --cap-lints=allow"
    flags += " --document-private-items --document-hidden-items"
    variables |= {"RUSTDOC": str(rustdoc), "RUSTDOCFLAGS": flags}
    # Both trees write the same files, so none may be left from the other.
    files = {crate: TARGET / f"doc/{crate.replace('-', '_')}.json" for crate in PUBLIC + INTERNAL}
    for file in files.values():
        file.unlink(missing_ok=True)
    cargo(workspace, "doc", "--locked", "--workspace", "--lib", "--no-deps", **variables)
    for crate in PUBLIC:
        api = json.loads(files[crate].read_bytes())
        for internal in INTERNAL:
            api = inline(api, json.loads(files[internal].read_bytes()))
        (FOLDER / f"{label}-{crate}.json").write_text(json.dumps(api), encoding="utf-8")


def install_semver_checks() -> Path:
    root = TARGET / f"cargo-semver-checks-{SEMVER_CHECKS}"
    program = root / "bin/cargo-semver-checks"
    if not program.exists():
        # An optimised build would take far longer than it saves.
        settings = ['package."*".opt-level=0', "debug=false", "incremental=false"]
        command = ["cargo", "install", "--locked", "--debug", f"--root={root}"]
        command += [f"--config=profile.dev.{setting}" for setting in settings]
        with tempfile.TemporaryDirectory() as build:
            command += [f"--target-dir={build}", f"cargo-semver-checks@{SEMVER_CHECKS}"]
            subprocess.run(command, check=True)
    return program


def check_api(release: Path) -> None:
    # Cargo keeps a workspace's own crates apart for each wrapper. Without this one, which does
    # nothing, it would take the release's crates for the working tree's in the same target folder.
    describe_api(release, "old", RUSTC_WORKSPACE_WRAPPER="env")
    describe_api(ROOT, "new")
    command = [str(install_semver_checks()), "semver-checks", "--release-type=minor"]
    broken = []
    for crate in PUBLIC:
        old, new = FOLDER / f"old-{crate}.json", FOLDER / f"new-{crate}.json"
        files = [f"--baseline-rustdoc={old}", f"--current-rustdoc={new}"]
        if subprocess.run([*command, *files], check=False).returncode != 0:
            broken.append(crate)
    if broken:
        sys.exit(f"error: cargo-semver-checks did not pass {' and '.join(broken)}")


def main() -> None:
    checks = {"api": check_api, "programs": check_programs}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", choices=checks, help="the default is both")
    only = parser.parse_args().only
    release = released_sources()
    try:
        for check in [checks[only]] if only else checks.values():
            check(release)
    except subprocess.SubprocessError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
