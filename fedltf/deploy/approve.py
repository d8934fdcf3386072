"""`fedltf deploy approve`: show what each waiting run would send, and take the answer."""

from pathlib import Path

import typer

from client_app.site.approvals import Approvals
from fedltf.deploy.layout import SiteFolder
from fedltf.deploy.node_config import node_without_data
from fedltf_core.events import printable
from fedltf_core.privacy.peers import accept_peers


def approve_runs(folder: Path) -> None:
    """Ask on the terminal. With no answer, the run goes on waiting."""
    node = node_without_data(SiteFolder.of(folder))
    approvals = Approvals(node.records)
    if not (waiting := approvals.waiting()):
        unasked = ' This site has approve = "always".' * (node.policy.approve == "always")
        print(f"No run waits for approval.{unasked}")
    for file, request in waiting.items():
        print(printable(request.text))
        yes = typer.confirm(f"Let {node.name} take part in this run?", default=None)
        if not approvals.answer(file, yes=yes):
            print("That run has ended meanwhile, so the answer is not kept.")
            continue
        if yes and request.terms:
            accept_peers(
                node.records, {name: key for name, key in request.terms.peers.items() if key}
            )
        print(
            "Approved. The run goes on once all have said yes."
            if yes
            else "Declined. The run is told so."
        )
