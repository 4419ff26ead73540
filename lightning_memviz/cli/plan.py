"""The command `plan`."""

import contextlib
import math
import os
import re
import signal
import socket
import sys
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from lightning_memviz.analysis.comparison import Comparison
from lightning_memviz.cli.opening import open_run
from lightning_memviz.cli.output import print_result, show
from lightning_memviz.errors import MemvizError
from lightning_memviz.model.capture import Capture
from lightning_memviz.model.job import Job
from lightning_memviz.model.labels import NOT_MEASURED
from lightning_memviz.model.plan import Allowance, Edit, Fix
from lightning_memviz.model.units import MIB, parse_option, parse_size, printable
from lightning_memviz.plan import fix
from lightning_memviz.plan.gpus import find_gpu
from lightning_memviz.plan.launch import ScriptFailed, check_machine
from lightning_memviz.plan.machine import Machine, machine_like
from lightning_memviz.plan.overlay import landlock
from lightning_memviz.plan.planner import PLACEHOLDER, Planner
from lightning_memviz.plan.protocol import Request
from lightning_memviz.plan.workspace import workspace
from lightning_memviz.report import text
from lightning_memviz.report.sentences import fix as fix_words
from lightning_memviz.report.sentences.verdict import plan_outcome, plan_verdict
from lightning_memviz.store.files import FsPath
from lightning_memviz.store.folder import REPORT, RankFiles, claim, run_name

if TYPE_CHECKING:
    from lightning_memviz.report.outputs import Outputs

_DEFAULT_GPU = "H100"
_FIXED = "fixed"  # the folder, within a plan's own, of the plan with the changes


def plan(arguments: Namespace) -> int:
    request = _request(arguments)
    bounds = _bounds(arguments.largest, request)
    if bounds and arguments.fix:
        raise MemvizError("--fix and --largest are two searches: choose one")
    destination = FsPath.of(arguments.output)
    if destination.exists() and not destination.is_folder():
        raise MemvizError(f"{destination}: is a file, and a plan needs a folder")
    hosts = [each for written in arguments.allow_host for each in _names_of_host(written)]
    check_machine()
    _warn_of_an_old_kernel()
    for ended in (signal.SIGTERM, signal.SIGHUP):  # so that the worker and its files go too
        signal.signal(ended, lambda number, frame: sys.exit(128 + number))
    try:
        with workspace([_allowed(name) for name in arguments.allow_write], hosts) as shared:
            planner = Planner(request, shared, lambda message: show(message, sys.stderr))
            capture = planner.largest(*bounds, _show_progress) if bounds else planner.plan()
            fixed = _search_for_a_fix(planner, capture) if arguments.fix else None
    except ScriptFailed as failure:
        show(failure.output.rstrip(), sys.stderr)
        raise
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return _deliver(arguments, capture, fixed, destination)


def _request(arguments: Namespace) -> Request:
    is_module = arguments.module is not None
    words = [*(arguments.module or ()), *arguments.script]
    words = words[words[:1] == ["--"] :]
    if not words:
        raise MemvizError("plan needs a script, or -m and a module (see `lightning-memviz plan --help`)")
    if not is_module and not os.path.exists(words[0]):
        raise MemvizError(f"{words[0]}: no such script")
    if arguments.gpus < 1:
        raise MemvizError(f"--gpus must be at least 1, got {arguments.gpus}")
    if not 0 <= arguments.scan < math.inf:
        raise MemvizError(f"--scan must be a number of seconds from 0 up, got {arguments.scan}")
    return Request(words[0], is_module, words[1:], arguments.gpus, _machine(arguments), arguments.scan)


def _machine(arguments: Namespace) -> Machine:
    gpu = None if arguments.gpu is None else find_gpu(arguments.gpu)
    if arguments.like is None:
        machine = Machine(gpu or find_gpu(_DEFAULT_GPU))
    else:
        machine = machine_like(open_run(arguments.like, arguments)[0], arguments.like, gpu)
    if arguments.memory is not None:
        if (capacity := parse_size(arguments.memory)) < 2 * MIB:
            raise MemvizError(f"--memory {arguments.memory} is too small for a GPU: give it a unit, like 40GiB")
        machine = replace(machine, gpu=replace(machine.gpu, capacity=capacity))
    if arguments.allowance is not None:
        size = parse_option("--allowance", arguments.allowance)
        machine = Machine(machine.gpu, Allowance(size, size, "option"))
    return machine


def _allowed(name: str) -> Path:
    folder = Path(name).expanduser().resolve()
    if folder.is_file():
        raise MemvizError(f"--allow-write {name}: is a file. Name its folder")
    return folder


def _names_of_host(written: str) -> list[str]:
    """Returns the host as it was written and by each of its addresses, each with its port if one was given."""
    if written.startswith(("/", "@")):  # a Unix socket
        return [written if written.startswith("@") else os.path.realpath(written)]
    try:
        is_bare_ipv6 = written.count(":") > 1 and "[" not in written and "//" not in written
        parts = urlsplit(f"//[{written}]" if is_bare_ipv6 else written if "//" in written else f"//{written}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = None
    if not host or not re.fullmatch(r"[\w.:-]{1,190}", host):
        raise MemvizError(f"--allow-host {written!r} is not a host: write it like db.example.com or 10.0.0.5:5432")
    names = [host]
    with contextlib.suppress(OSError, UnicodeError):  # the script may have a way to resolve it
        names += [str(address[0]) for *_, address in socket.getaddrinfo(host, None)]
    return [f"{name}:{port}" if port else name for name in names]


def _warn_of_an_old_kernel() -> None:
    version = landlock.version()
    if version >= landlock.GUARDS_TRUNCATION:
        return
    lack, harm = "has no Landlock", "change"
    if version:
        lack, harm = "has an old Landlock", "truncate"
    show(
        f"Warning: this kernel {lack}. The script's writes are still redirected, but code that calls the kernel "
        f"without the C library could {harm} your files. Linux 6.2 can prevent that.",
        sys.stderr,
    )


def _bounds(written: str | None, request: Request) -> tuple[int, int] | None:
    if written is None:
        return None
    match = re.fullmatch(r"(\d{1,12}):(\d{1,12})", written.strip())
    if not match or int(match[1]) > int(match[2]):
        raise MemvizError(f"--largest {written!r} is not a range: write it like 1:256")
    if not any(PLACEHOLDER in each for each in request.arguments):
        raise MemvizError("--largest needs {} among the script's arguments, where the value goes")
    return int(match[1]), int(match[2])


def _show_progress(value: int, capture: Capture | None) -> None:
    show(f"  {value}: {plan_outcome(capture) if capture else 'gives no batch'}", sys.stderr)


def _search_for_a_fix(planner: Planner, capture: Capture) -> Capture | None:
    """Puts the fix into the capture, and returns the plan with its changes."""

    def tell(edits: list[Edit], outcome: Capture | str) -> None:
        result = f"fails with {outcome}" if isinstance(outcome, str) else plan_outcome(outcome)
        show(printable(f"  {'; '.join(map(fix_words.title, edits))}: {result}"), sys.stderr)

    if not (planned := capture.setup.plan) or planned.fits:
        return None
    show(f"As it is, the job {plan_outcome(capture)}. Planning it with changes:", sys.stderr)
    found, fixed = fix.find(planner, capture, tell)
    capture.setup.plan = replace(planned, fix=found)
    return fixed


def _save(capture: Capture, folder: FsPath) -> "Outputs":
    from lightning_memviz.report.outputs import Outputs  # pandas and pyecharts load while the worker starts

    capture.setup.name = run_name(folder)
    RankFiles(folder, 0).save_whole(capture)
    (outputs := Outputs(Job([capture]))).write(folder)
    return outputs


def _fix_as_data(found: Fix | None) -> dict[str, Any]:
    """Changes that do not make the job fit are no fix."""
    if not found:
        return {"fix": None}

    def listed(edits: list[Edit]) -> list[dict[str, Any]]:
        return [{"name": each.name, "code": each.code, "changes_results": each.changes_results} for each in edits]

    data = {"changes": listed(found.changes), "peak_bytes": found.peak_bytes}
    data |= {"peak_reserved_bytes": found.reserved_bytes, "world_size": found.world_size, "dirpath": found.dirpath}
    closest = {**data, "short_bytes": -found.spare_bytes} if found.changes and not found.fits else None
    return {"fix": data if found.fits else None, "closest": closest, "not_planned": listed(found.unplanned)}


def _deliver(arguments: Namespace, capture: Capture, fixed: Capture | None, destination: FsPath) -> int:
    planned = capture.setup.plan
    assert planned
    try:
        folder = claim(destination, capture.run_id, 0).folder
        if fixed and planned.fix:
            from lightning_memviz.report.page import comparison_page

            planned.fix.dirpath = str(folder / _FIXED)
            compared = Comparison.of(Job([capture]), _save(fixed, folder / _FIXED).job)
            (folder / _FIXED / "comparison.html").write(text.as_bytes(comparison_page(compared, "as it is", "fixed")))
        job = (outputs := _save(capture, folder)).job
    except OSError:
        show(plan_verdict(Job([capture])) or "", sys.stderr)
        raise
    data = {
        "plan": True,
        "fits": planned.fits,
        "verdict": planned.verdict,
        "peak_bytes": job.peak_bytes,
        "peak_reserved_bytes": planned.reserved_bytes,
        "capacity_bytes": capture.setup.capacity_bytes,
        "allowance_bytes": planned.allowance_bytes,
        "gpu": planned.gpu,
        "world_size": capture.world_size,
        **({"largest": planned.search.largest} if planned.search else {}),
        **(_fix_as_data(planned.fix) if arguments.fix else {}),
        "dirpath": str(folder),
        "notes": [each.text for each in outputs.findings if each.code == NOT_MEASURED],
    }
    print_result(arguments, data, text.summary(job, outputs.findings, str(folder / REPORT)))
    return 0 if planned.fits or (planned.fix and planned.fix.fits) else 1
