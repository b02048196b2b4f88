"""The verbs that look after the cache."""

from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from nvrtc_kernels.jit import bundle, settings, upkeep

from .text import AsJson, date, parse_duration, parse_size, print_json, print_table

DryRun = Annotated[bool, typer.Option("--dry-run", help="Only say what would be removed.")]


def list_entries(
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="WORD", hidden=True),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List the kernels in the writable and the read-only caches.

    With words, such as `sm_90a moe`, it lists only the kernels whose names hold all of them.
    """
    entries = [
        stored.summary() for stored in upkeep.scan() if all(w.lower() in stored.name.lower() for w in words or ())
    ]
    if as_json:
        print_json(entries)
        return
    if entries:
        rows = [
            (e["key"][:12], e["arch"], e["kernel"], e["label"], decimal(e["bytes"]), date(e["last_used"]))
            for e in entries
        ]
        print_table(("key", "arch", "kernel", "shape", "size", "last used"), rows)
    roots = ", ".join(map(str, settings.caches()))
    typer.echo(f"{len(entries)} kernels, {decimal(sum(entry['bytes'] for entry in entries))}, in {roots}")


def show(key: Annotated[str, typer.Argument(metavar="KEY", hidden=True)], as_json: AsJson = False) -> None:
    """Print one kernel's options, registers, shared memory and source.

    KEY is a key from `list`, or its start.
    """
    details = upkeep.describe(key)
    if as_json:
        print_json(details)
        return
    source = details.pop("source")
    details |= {"options": " ".join(map(str, details["options"])), "last_used": date(details["last_used"])}
    for name, value in details.items():
        typer.echo(f"// {name.replace('_', ' ')}: {'not known for PTX' if value is None else value}")
    typer.echo(f"\n{source}")


def verify(
    fix: Annotated[bool, typer.Option("--fix", help="Remove the damaged entries of the writable cache.")] = False,
    as_json: AsJson = False,
) -> None:
    """Check every entry's checksum. Fails if one is unreadable, or if a damaged one remains."""
    entries = upkeep.scan()
    faults = {stored: fault for stored in entries if (fault := stored.fault())}
    damaged = {stored: str(fault) for stored, fault in faults.items() if isinstance(fault, ValueError)}
    unreadable = {stored: fault.strerror for stored, fault in faults.items() if isinstance(fault, OSError)}
    removed = [stored for stored in damaged if fix and stored.root == settings.cache_dir()]
    if removed:
        upkeep.remove(removed)
    if as_json:
        details = [{"path": str(stored.path), "damage": damage} for stored, damage in damaged.items()]
        unread = [{"path": str(stored.path), "cause": cause} for stored, cause in unreadable.items()]
        print_json({"entries": len(entries), "damaged": details, "unreadable": unread, "removed": len(removed)})
    else:
        for stored, cause in (damaged | unreadable).items():
            typer.echo(f"{stored.path}: {cause}")
        more = f", {len(unreadable)} unreadable" if unreadable else ""
        typer.echo(f"{len(entries)} entries, {len(damaged)} damaged, {len(removed)} removed{more}")
    raise typer.Exit(int(len(faults) > len(removed)))


def prune(
    max_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Keep the most recently used up to this size, such as 500MB.")
    ] = None,
    max_age: Annotated[
        str | None,
        typer.Option("--max-age", "--older-than", metavar="AGE", help="Remove what was unused this long, such as 30d."),
    ] = None,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Remove kernels from the writable cache by size and age."""
    if max_size is None and max_age is None:
        raise ValueError("give --max-size, --max-age or both; `clear` removes everything")
    limits = None if max_size is None else parse_size(max_size), None if max_age is None else parse_duration(max_age)
    _remove(upkeep.choose_to_prune(*limits), dry_run, as_json)


def clear(dry_run: DryRun = False, as_json: AsJson = False) -> None:
    """Remove every kernel from the writable cache."""
    _remove(upkeep.scan([settings.cache_dir()]), dry_run, as_json)


def _remove(entries: list[upkeep.Stored], dry_run: bool, as_json: bool) -> None:
    if not dry_run:
        upkeep.remove(entries)
    size = sum(stored.size for stored in entries)
    if as_json:
        print_json({"removed": len(entries), "bytes": size, "dry_run": dry_run})
    else:
        typer.echo(f"{'Would remove' if dry_run else 'Removed'} {len(entries)} kernels, {decimal(size)}")


def export_bundle(file: Annotated[Path, typer.Argument(metavar="FILE", hidden=True)], as_json: AsJson = False) -> None:
    """Write all cached kernels and tuning tables into one checksummed FILE."""
    count = bundle.export_bundle(file)
    print_json({"kernels": count, "file": str(file)}) if as_json else typer.echo(f"Exported {count} kernels to {file}")


def import_bundle(file: Annotated[Path, typer.Argument(metavar="FILE", hidden=True)], as_json: AsJson = False) -> None:
    """Add an exported FILE's kernels and tables to the writable cache: all of them, or none."""
    count, root = bundle.import_bundle(file), settings.cache_dir()
    print_json({"kernels": count, "cache": str(root)}) if as_json else typer.echo(
        f"Imported {count} kernels into {root}"
    )
