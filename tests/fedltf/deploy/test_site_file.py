"""What site.toml says reaches the site, through Flower's own reading of a node config."""

import pytest
import tomli_w
from flwr.common.config import parse_config_args
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from client_app.site.node import Node
from fedltf.deploy.layout import SiteFolder
from fedltf.deploy.node_config import node_config
from fedltf.deploy.toml_files import SiteFile
from fedltf_core.errors import DataError

WRITTEN = SiteFile(server="a:1", site="north").text()


def site_with(folder, text):
    (folder / "site.toml").write_text(text, encoding="utf-8")
    return SiteFolder(folder)


def node_of(site):
    config = node_config(site, None, site.path / "site.toml")
    (file := site.path / "node.toml").write_text(tomli_w.dumps(config))
    return Node.from_config(parse_config_args([str(file)]))


def test_a_site_names_the_columns_of_its_table_in_its_own_file(tmp_path):
    more = "data.encoding = 'cp1250'\ndata.unlabelled = ['-1', 'not, yet']\ndata.columns.label"
    written = WRITTEN.replace("# data.columns", "data.columns").replace("data.columns.label", more)

    data = node_of(site_with(tmp_path, written)).data_settings()

    assert (data.columns.label, data.columns.group) == ("diagnosis", "patient_id")
    assert (data.encoding, data.unlabelled) == ("cp1250", ("-1", "not, yet"))


def test_the_policy_reaches_the_site(tmp_path):
    written = WRITTEN.replace("code = []", f'code = ["{"AB" * 32}"]')

    node = node_of(site_with(tmp_path, written.replace('"on-change"', '"ask"')))

    assert (node.installed, node.policy.approve, node.min_images) == (True, "ask", 5)
    assert node.policy.approved_code == ("ab" * 32,)
    assert node.records == tmp_path / "records"


def test_what_is_left_out_has_its_safe_value(tmp_path):
    node = node_of(site_with(tmp_path, WRITTEN.partition("# The fewest images")[0]))

    assert (node.policy.secure_aggregation, node.policy.approve) == (True, "on-change")
    assert (node.min_images, [node.policy.peers_needed(n) for n in (1, 2, 9)]) == (5, [2, 2, 3])


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.text(), st.text(min_size=1), st.none() | st.floats(0.1, 99))
def test_a_file_is_read_back_as_it_was_written(tmp_path, path, column, most):
    values = {"data-path": path, "data": {"columns": {"label": column}, "unlabelled": ["a", "b"]}}
    policy = {"max-epsilon": most, "methods": [column]}
    site = SiteFile.model_validate({"server": "a", "site": "b", **values, "policy": policy})

    assert site_with(tmp_path, site.text()).read() == site


@pytest.mark.parametrize(
    ("written", "message"),
    [
        (WRITTEN.replace("code = []", 'code = ["0123456789abcdef"]'), "approved-code is wrong"),
        (WRITTEN.replace('"on-change"', '"onchange"'), "policy.approve is wrong"),
        (WRITTEN + 'code = "coordinator"\n', "policy.code is wrong"),
        (WRITTEN + "device = 'cpu'\n", r"belongs above the line \[policy\]"),
        (WRITTEN + "data.encoding = 'cp1250'\n", r"belongs above the line \[policy\]"),
        (WRITTEN.replace("version = 3", "version = 4"), "later FedLTF"),
    ],
)
def test_a_slip_in_the_policy_is_refused_and_never_loosens_it(tmp_path, written, message):
    with pytest.raises(DataError, match=message):
        site_with(tmp_path, written).read()
