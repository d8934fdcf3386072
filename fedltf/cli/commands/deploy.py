"""The `fedltf deploy` commands."""

from pathlib import Path
from typing import Annotated

import typer

from fedltf.cli.exits import exit_codes

app = typer.Typer(
    no_args_is_help=True, help="Train with sites on separate machines.", rich_markup_mode=None
)

Deployment = Annotated[Path, typer.Argument(metavar="DIR", help="The deployment's folder.")]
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
) -> None:
    """Write a folder for the server and one for each site."""
    with exit_codes():
        from fedltf.deploy.setup import init_deployment

        print(init_deployment(folder, server, [*(sites or []), *(more or [])], control_port))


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
) -> None:
    """Train on the deployment, from the server's machine. Exits with the run's status."""
    with exit_codes():
        from fedltf import api

        api.run_deployed(folder, overrides or [])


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
def site(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The site's folder.")],
    images: Annotated[
        Path | None, typer.Argument(help="Instead of data-path in site.toml.")
    ] = None,
    labels: Annotated[Path | None, typer.Argument(help="Instead of labels in site.toml.")] = None,
) -> None:
    """Run a site until it is stopped; its start.sh calls this."""
    with exit_codes():
        from fedltf.deploy.site import join

        join(folder, images, labels)
