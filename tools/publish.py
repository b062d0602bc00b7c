"""Upload build/, the benchmark and the card to the kernel Hub, on the branch of build.toml's version.

The token comes from HF_TOKEN or from `hf auth login`.
"""

from __future__ import annotations

import argparse
import re
import sys
from pathlib import Path
from types import ModuleType

import jinja2
from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from kernels import get_local_kernel

from .builder.layout import built_variants, contents
from .builder.project import CHECKOUT, BuildError, Project
from .builder.toolchain import output_of
from .release import release_problems

PLACEHOLDER_OWNER = "org"
REPO_TYPE = "kernel"


def check(project: Project, repo_id: str) -> None:
    if not re.fullmatch(r"[\w.-]+/[\w.-]+", repo_id) or repo_id.startswith(f"{PLACEHOLDER_OWNER}/"):
        raise BuildError(f"{repo_id!r} is not a repository to publish to: give REPO=owner/{project.name}")
    if changes := output_of("git", "-C", project.root, "status", "--porcelain", "--untracked-files=all"):
        raise BuildError(f"the working tree is dirty:\n{changes.rstrip()}")
    if found := release_problems(project.root):
        raise BuildError("\n  ".join(["build/ is not a release:", *found]))


def render_card(project: Project, repo_id: str, package: ModuleType, has_benchmark: bool) -> str:
    """CARD.md, with the variables and the settings that kernel-builder gives it."""
    layers = vars(package.layers) if "layers" in package.__all__ else {}
    template = jinja2.Template(
        (project.root / "CARD.md").read_text(), undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    return template.render(
        repo_id=repo_id,
        version=project.version,
        license=project.license.lower(),
        functions=[name for name in package.__all__ if name != "layers"],
        layers=sorted(name for name, layer in layers.items() if not name.startswith("_") and hasattr(layer, "forward")),
        has_benchmark=has_benchmark,
    )


def collect(project: Project, repo_id: str) -> dict[str, bytes]:
    """The files of the version branch, by their paths there."""
    root = project.root
    benchmarks = {f"benchmarks/{file.name}": file.read_bytes() for file in root.glob("benchmarks/benchmark*.py")}
    card = render_card(project, repo_id, get_local_kernel(root / "build", backend="cpu"), bool(benchmarks))
    files = {"README.md": card.encode(), **benchmarks}
    for folder in built_variants(root / "build"):
        files.update({f"build/{folder.name}/{name}": data for name, data in contents(folder).items()})
    return files


def upload(api: HfApi, repo_id: str, branch: str, files: dict[str, bytes], message: str) -> None:
    """Replace the release in one commit, so that an interruption at any point leaves the old one or the new one."""
    api.create_repo(repo_id, repo_type=REPO_TYPE, exist_ok=True)
    heads = {ref.name: ref.target_commit for ref in api.list_repo_refs(repo_id, repo_type=REPO_TYPE).branches}
    parent = heads.get(branch, heads["main"])
    present = api.list_repo_files(repo_id, repo_type=REPO_TYPE, revision=parent)

    # Variants built elsewhere, such as for another processor, have users too. A new branch starts without them.
    kept = _variants(present) - _variants(list(files)) if branch in heads else set()
    for variant in sorted(kept):
        print(f"warning: {variant} stays as it is, since build/ has no such variant", file=sys.stderr)
    stale = [
        path
        for path in present
        if path.startswith(("build/", "benchmarks/")) and path not in files and not _variants([path]) & kept
    ]
    additions = [CommitOperationAdd(path, data) for path, data in files.items()]
    if branch not in heads:
        # The loader offers a version as soon as its branch exists, so the slow part comes first.
        api.preupload_lfs_files(repo_id, additions, repo_type=REPO_TYPE, free_memory=False)
        api.create_branch(repo_id, branch=branch, revision=parent, repo_type=REPO_TYPE)
    operations: list[CommitOperation] = [*map(CommitOperationDelete, stale), *additions]
    api.create_commit(
        repo_id, operations, commit_message=message, repo_type=REPO_TYPE, revision=branch, parent_commit=parent
    )
    # The Hub shows the card of main, which should describe the newest version.
    if all(int(name[1:]) <= int(branch[1:]) for name in heads if re.fullmatch(r"v\d+", name)):
        card = CommitOperationAdd("README.md", files["README.md"])
        api.create_commit(repo_id, [card], commit_message=message, repo_type=REPO_TYPE)


def _variants(paths: list[str]) -> set[str]:
    return {path.split("/")[1] for path in paths if path.startswith("build/")}


def publish(project: Project, repo_id: str, dry_run: bool) -> None:
    check(project, repo_id)
    files, branch = collect(project, repo_id), f"v{project.version}"
    commit = output_of("git", "-C", project.root, "rev-parse", "HEAD").strip()
    summary = (
        f"{len(files)} files ({sum(map(len, files.values())) / 1e6:.1f} MB) of {commit[:10]} to {repo_id}@{branch}"
    )
    if dry_run:
        print(*sorted(files), f"Would publish {summary}.", sep="\n")
        return
    token = get_token()
    if not token:
        raise BuildError("no Hub token: set HF_TOKEN, or run `hf auth login`")
    try:
        upload(HfApi(token=token), repo_id, branch, files, f"Release {commit}")
    except Exception as error:
        # A server's reply can quote the request's headers, so neither the message nor a traceback is shown as it is.
        reason = "\n".join(map(str, filter(None, [error, error.__cause__]))).replace(token, "<token>")
        raise BuildError(f"the upload stopped, and is safe to repeat: {reason}") from None
    print(f"Published {summary}.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.publish", description=__doc__)
    parser.add_argument("--repo", metavar="OWNER/NAME", help="default: hub.repo-id in build.toml")
    parser.add_argument("--dry-run", action="store_true", help="check everything and list the files, with no network")
    parser.add_argument("--project", type=Path, default=CHECKOUT, help="the folder of build.toml")
    arguments = parser.parse_args()
    try:
        project = Project.open(arguments.project)
        publish(project, arguments.repo or project.repo_id or "", arguments.dry_run)
    except BuildError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
