"""The generated files, and a real SuperLink, nginx and SuperNodes started from them."""

import http.client
import shutil
import ssl
from contextlib import ExitStack, closing

import pytest
from cryptography import x509
from hypothesis import given
from hypothesis import strategies as st

import fedltf
from fedltf.deploy.layout import SiteFolder, split_address
from fedltf.deploy.setup import make_node_key
from fedltf.deploy.toml_files import ServerFile, keep_this_start
from fedltf.processes import FlowerCli, free_port
from fedltf.runtimes.submission import stage_app
from tests.support.deployment import Started, eventually, init
from tests.support.runs import BIN, command, same_weights, settings_for, summary_of, weights_of
from tests.support.secure_sums import SECURE
from tests.support.user_data import QUICK, cli, make_classes, make_sites, read_csv, refusal


def test_each_site_gets_its_own_key_and_nothing_of_the_servers(tmp_path):
    (tmp_path / "own.pub").write_bytes(make_node_key(tmp_path / "own.key"))
    folder = init(
        tmp_path / "fed", "--site", "north", "St Mary", "--site", f"own={tmp_path / 'own.pub'}"
    )

    keys = {file.relative_to(folder).as_posix(): file for file in folder.rglob("*.key")}
    assert keys.keys() == {
        "server/ca.key",
        "server/server.key",
        "sites/north/node.key",
        "sites/St Mary/node.key",
    }
    assert {file.stat().st_mode & 0o777 for file in keys.values()} == {0o600}
    assert len({file.read_bytes() for file in folder.glob("server/keys/*.pub")}) == 3
    assert "listen 0.0.0.0:9443 ssl" in (folder / "server/nginx.conf").read_text()
    assert (
        f'ExecStart="{folder}/server/start.sh"'
        in (folder / "server/fedltf-server.service").read_text()
    )


def test_init_and_add_write_the_safe_policy_for_the_number_of_sites(tmp_path):
    folder = init(tmp_path, "--site", "north", "south")
    assert cli("deploy", "add", folder, "--site", "west").exit_code == 0

    policies = [SiteFolder(site).read().policy for site in sorted(folder.glob("sites/*"))]

    assert [each.min_peers for each in policies] == [2, 2, 3]
    assert {(each.secure_aggregation, each.approve) for each in policies} == {(True, "on-change")}


def test_status_warns_for_as_long_as_a_sites_private_key_lies_on_the_server(tmp_path):
    folder = init(tmp_path, "--site", "north", "south")
    shutil.rmtree(folder / "sites/north")
    assert "private keys of south still lie" in cli("deploy", "status", folder).stdout

    shutil.rmtree(folder / "sites")
    assert "Warning" not in cli("deploy", "status", folder).stdout


def test_the_unit_repeats_a_start_by_hand_but_never_as_root(tmp_path, monkeypatch):
    monkeypatch.setenv("LOGNAME", "root")
    monkeypatch.setenv("HTTPS_PROXY", "http://me:secret@127.0.0.1:3128")

    keep_this_start("site", tmp_path, [tmp_path / "100% $cans"])

    unit, variables = (tmp_path / "fedltf-site.service").read_text(), tmp_path / "service.env"
    assert f'ExecStart="{tmp_path}/start.sh" "{tmp_path}/100%% $$cans"\n' in unit
    for line in ("User=fedltf", "RestartPreventExitStatus=2", f"EnvironmentFile=-{variables}"):
        assert line in unit.splitlines()
    assert "HTTPS_PROXY=http://me:secret@127.0.0.1:3128\n" in variables.read_text()
    assert ("secret" in unit, variables.stat().st_mode & 0o777) == (False, 0o600)


def test_a_renewed_certificate_is_from_the_authority_that_the_sites_hold(tmp_path):
    folder = init(tmp_path, "--site", "north")
    before = (folder / "server/server.crt").read_bytes()

    assert cli("deploy", "renew", folder).exit_code == 0

    authority, renewed = (
        x509.load_pem_x509_certificate((folder / name).read_bytes())
        for name in ("sites/north/ca.crt", "server/server.crt")
    )
    renewed.verify_directly_issued_by(authority)
    assert renewed != x509.load_pem_x509_certificate(before)
    names = renewed.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    assert "fl.example.org" in names.get_values_for_type(x509.DNSName)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("init fed --server a --site b", "already holds a deployment"),
        ("init new --server https://a --site b", "HOST or HOST:PORT"),
        ("init new --server a:9093 --site b", "Change --control-port"),
        ("init new --server a --trial --site b", "its server cannot be a"),
        ("run fed method=fedcorr", "`secure-aggregation = true` in its site.toml"),
        ("init new --server a", "Name the sites"),
        ("init new --server a --site b --site B", "already a site B"),
        ("init new --server a --site ../b", "cannot be a site's name"),
        ("add fed --site b=fed/sites/north/node.key", "not a site's public key"),
        ("add fed --site b=fed/server/keys/north.pub", "another site's key"),
        ("add new --site b", "holds no deployment"),
        ("run fed data=folder data.path=x", "read their own images"),
        ("run fed runtime=ray", "cannot affect a deployed run"),
        ("run fed partition.sites=2", "the sites that it lists"),
        ("site fed/sites/north absent", "does not exist"),
        ("logs fed", "No run has been submitted"),
        ("status new", "holds no deployment"),
        ("check fed", "has no site.toml"),
        ("approve fed", "has no site.toml"),
    ],
)
def test_a_mistake_is_refused_and_writes_nothing(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    before = set(init(tmp_path / "fed", "--site", "north").parent.rglob("*"))
    assert message in refusal("deploy", *arguments.split())
    assert set(tmp_path.rglob("*")) == before


@given(st.text("a1.:[]-; ", max_size=9) | st.ip_addresses(v=6).map("[{}]:1".format))
def test_an_address_is_read_back_or_refused(text):
    try:
        host, port = split_address(text)
    except fedltf.SettingsError:
        assert not text.startswith("[") or not text.endswith("]:1") or len(text) < 10
    else:
        assert split_address(ServerFile(host=host, port=port, control_port=1).address) == (
            host,
            port,
        )
        assert not set(host) & set("; []")


@pytest.mark.slow
def test_three_sites_train_over_tls_and_the_door_is_closed(tmp_path):
    names, port = ("north", "south", "west"), free_port()
    images, test = make_sites(tmp_path / "images", names, 4), make_classes(tmp_path / "test", 2, 50)
    options = ("--trial", "--site", "north", "south", "--control-port", free_port())
    folder = init(tmp_path / "our fed", *options, server=f"127.0.0.1:{port}")
    authority = folder / "sites/north/ca.crt"
    stranger = shutil.copytree(folder / "sites/north", tmp_path / "stranger")
    (tmp_path / "stranger.pub").write_bytes(make_node_key(stranger / "node.key"))
    rounds = [f"{phase}.rounds=1" for phase in ("pretrain", "probe", "finetune")]
    job = (
        *QUICK,
        "method=fedltf",
        "keep_better_phase=false",
        *rounds,
        "model=resnet18",
        "data.image_size=8",
        f"data.test={test}",
    )

    with ExitStack() as stack:
        server = stack.enter_context(closing(Started(folder / "server/start.sh")))
        server.wait_for("Ready")
        assert cli("deploy", "add", folder, "--site", "west").exit_code == 0
        for name in names:
            stack.enter_context(
                closing(Started(folder / "sites" / name / "start.sh", images / name))
            )

        with closing(Started(stranger / "start.sh", images / "north")) as refused:
            refused.wait_for("The server refused this key")
        outside = FlowerCli.create(tmp_path / "outside", port, authority)
        app = stage_app(tmp_path / "app", settings_for(), {"overrides": ""})
        for attempt in (
            ("supernode", "register", str(tmp_path / "stranger.pub")),
            ("run", str(app)),
        ):
            assert "403" in outside.output_of(*attempt)
        context = ssl.create_default_context(cafile=authority)
        for path in (
            "/health",
            "/v1/runtime/",
            "/v1/fleet/../control/",
            "/v1/fleet/%2e%2e/control/",
        ):
            with closing(
                http.client.HTTPSConnection("127.0.0.1", port, context=context)
            ) as connection:
                connection.request("POST", path)
                assert connection.getresponse().status == 403

        run = (BIN / "fedltf", "deploy", "run", folder, *job, "output_dir=run")
        dry = command(*run, "--dry-run", cwd=tmp_path)
        assert (dry.returncode, "36 training" in dry.stdout) == (0, True), dry.stdout + dry.stderr
        assert not (tmp_path / "run").exists()
        result = command(*run, cwd=tmp_path)
        eventually(lambda: not any(folder.glob("server/run/flwr-home/apps/*")))

    assert result.returncode == 0, result.stdout + result.stderr
    assert "finetune round 1/1" in result.stdout
    assert not any(folder.glob("sites/*/run/flwr-home/apps/*"))
    assert "Receiving" not in (folder / "sites/north/log").read_text()
    assert (tmp_path / "run/model.safetensors").stat().st_size > 5e6
    assert [site["name"] for site in summary_of(tmp_path / "run")["sites"]] == list(names)
    simulated = fedltf.run(
        *job,
        SECURE,
        "data=sites",
        f"data.path={images}",
        f"output_dir={tmp_path / 'simulated'}",
    )
    for name in names:
        (results,) = folder.glob(f"sites/{name}/work/runs/*")
        assert same_weights(weights_of(results), weights_of(simulated.folder))
        assert len(read_csv(results / "suspects.csv")) == 12
    stopped = cli("deploy", "run", folder, f"output_dir={tmp_path / 'never'}")
    assert (stopped.exit_code, "not running" in stopped.stderr) == (1, True)
