"""The `fedltf deploy` commands."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from fedltf.cli.common import exit_codes
from fedltf_core.events import printable

app = typer.Typer(
    no_args_is_help=True, help="Train with sites on separate machines.", rich_markup_mode=None
)
Deployment = Annotated[Path, typer.Argument(metavar="DIR", help="The deployment's folder.")]
SiteDir = Annotated[Path, typer.Argument(metavar="SITE_DIR", help="The site's folder.")]
Images = Annotated[Path | None, typer.Argument(help="Instead of data-path in site.toml.")]
Labels = Annotated[Path | None, typer.Argument(help="Instead of labels in site.toml.")]
Sites = Annotated[
    list[str] | None,
    typer.Option(
        "--site", metavar="NAME[=KEY]", help="A site, and its public key if it made its own."
    ),
]
MoreSites = Annotated[list[str] | None, typer.Argument(hidden=True, metavar="")]


@app.command()
def init(
    folder: Deployment,
    server: Annotated[
        str, typer.Option(metavar="HOST[:PORT]", help="Where sites reach this machine; port 9443.")
    ],
    sites: Sites = None,
    more: MoreSites = None,
    control_port: Annotated[
        int, typer.Option(min=1, max=65535, metavar="PORT", help="On loopback.")
    ] = 9093,
    production: Annotated[
        bool,
        typer.Option(
            "--production/--trial",
            help="A trial's server is on loopback, and its sites say yes by themselves.",
        ),
    ] = True,
) -> None:
    """Write a folder for the server and one for each site."""
    with exit_codes():
        from fedltf.deploy.setup import init_deployment

        names = [*(sites or []), *(more or [])]
        print(init_deployment(folder, server, names, control_port, trial=not production))


@app.command()
def add(folder: Deployment, sites: Sites = None, more: MoreSites = None) -> None:
    """Add sites. A running server admits them at once."""
    with exit_codes():
        from fedltf.deploy.setup import add_sites

        print(add_sites(folder, [*(sites or []), *(more or [])]))


@app.command()
def run(
    folder: Deployment,
    overrides: Annotated[list[str] | None, typer.Argument(metavar="[OVERRIDE]...")] = None,
    detach: Annotated[bool, typer.Option("--detach", help="Return once it is submitted.")] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the plan; train nothing, and ask no one.")
    ] = False,
) -> None:
    """Train on the sites' images, with the settings that suit them. Run it on the server."""
    with exit_codes():
        from fedltf import api

        api.run_deployed(folder, overrides or [], detach=detach, dry_run=dry_run)


@app.command()
def status(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="The deployment's folder, or a site's.")
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print it as JSON.")] = False,
) -> None:
    """Show the sites and the run or, at a site, its connection, its job and what it sent."""
    with exit_codes():
        if (folder.expanduser() / "site.toml").is_file():
            from fedltf.deploy.site_status import site_status as read
            from fedltf.deploy.site_status import site_text as as_text
        else:
            from fedltf.deploy.server_status import server_status as read
            from fedltf.deploy.server_status import server_text as as_text
        found = read(folder)
        print(json.dumps(found, indent=2) if as_json else printable(as_text(found)))


@app.command()
def logs(
    folder: Deployment,
    follow: Annotated[
        bool | None,
        typer.Option(
            "--follow/--no-follow", help="Go on to the run's end; so it does on a terminal."
        ),
    ] = None,
) -> None:
    """Show the log of the latest run. Ctrl-C leaves the run going."""
    with exit_codes():
        from fedltf.deploy.submitted import show_log

        show_log(folder, follow=sys.stdout.isatty() if follow is None else follow)


@app.command()
def stop(folder: Deployment) -> None:
    """Stop the runs that are going. Each can be resumed."""
    with exit_codes():
        from fedltf.deploy.submitted import stop_runs

        print(stop_runs(folder))


@app.command()
def check(folder: SiteDir, images: Images = None, labels: Labels = None) -> None:
    """Test a site's address, certificate, key, clock, version, data and disk."""
    with exit_codes():
        from fedltf.deploy.site_check import check_site

        check_site(folder, images, labels)


@app.command()
def approve(folder: SiteDir) -> None:
    """Show what a waiting run would make this site send, and ask whether it may."""
    with exit_codes():
        from fedltf.deploy.approve import approve_runs

        approve_runs(folder)


@app.command()
def renew(folder: Deployment) -> None:
    """Give the server a new certificate."""
    with exit_codes():
        from fedltf.deploy.setup import renew_certificate

        print(renew_certificate(folder))


@app.command()
def server(folder: Deployment) -> None:
    """Run the server until it is stopped; its start.sh calls this."""
    with exit_codes():
        from fedltf.deploy.server import serve

        serve(folder)


@app.command()
def site(folder: SiteDir, images: Images = None, labels: Labels = None) -> None:
    """Run a site until it is stopped; its start.sh calls this."""
    with exit_codes():
        from fedltf.deploy.site import join

        join(folder, images, labels)
