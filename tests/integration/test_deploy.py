"""The deployment files, validated by their own tools and against the command line and settings of nextpick."""

import json
import re
import subprocess
import tomllib
from pathlib import Path

import pytest
import yaml

from nextpick.cli.main import nextpick
from nextpick.config.settings import Settings, load_settings
from nextpick.streams.http.addresses import get_advertised_url
from nextpick.streams.worker.metrics import WorkerMetrics
from tests.support.programs import install_conda_program, install_debian_program

ROOT = Path(__file__).parents[2]
CHART_DIRECTORY = ROOT / "deploy/chart"
ALERTS_PATH = CHART_DIRECTORY / "files/alerts.yml"
ALERT_RULES = yaml.safe_load(ALERTS_PATH.read_text())["groups"][0]["rules"]


def run_tool(*command):
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def validate_command(arguments, variables=()):
    """Raise if `arguments` have an unknown command, flag or value, or `variables` an unknown setting."""
    name, *options = arguments
    nextpick.commands[name].make_context(name, options)
    setting_names = {name.removeprefix("NEXTPICK_").lower() for name in variables if name.startswith("NEXTPICK_")}
    assert setting_names <= set(Settings.__struct_fields__)


def test_compose_file_has_valid_commands_ports_and_volumes():
    compose = install_conda_program("docker-compose", ">=2.30", "docker-compose")
    services = json.loads(run_tool(compose, "--profile", "gpu", "config", "--format", "json"))["services"]
    assert services.keys() == {"kafka", "worker", "gpu-worker", "trainer", "prometheus"}
    for name in "worker", "gpu-worker", "trainer":
        validate_command(services[name]["command"], services[name]["environment"])
        assert f"FROM base AS {services[name]['build']['target']}\n" in (ROOT / "deploy/Dockerfile").read_text()
    for service in services["worker"], services["gpu-worker"]:
        volume_types = {volume["target"]: volume["type"] for volume in service["volumes"]}
        assert volume_types[service["environment"]["NEXTPICK_STATE_DIRECTORY"]] == "volume"
    for service in services.values():
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
        assert all(Path(volume["source"]).exists() for volume in service["volumes"] if volume["type"] == "bind")


def test_images_are_non_root_and_only_trainers_have_torch():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    stages = (ROOT / "deploy/Dockerfile").read_text().split("FROM base AS ")[1:]
    assert len(stages) == 4
    for stage in stages:
        requirements = [name for extra in re.search(r"\)\[(.*)\]", stage)[1].split(",") for name in extras[extra]]
        has_torch = any(name.startswith("torch") for name in requirements + extras["serving"])
        assert has_torch == stage.startswith(("trainer", "cpu-trainer"))
        assert "USER 1000" in stage
        validate_command(json.loads(re.search("CMD (.*)", stage)[1]))


def test_chart_lints_and_renders_valid_commands_and_settings(tmp_path, monkeypatch):
    helm = install_conda_program("kubernetes-helm", ">=3.15", "helm")
    values = {
        "settings": {"count": 12, "feeds": {"for_you": {"rules": {"at_most": {"brand": 3}}}}},
        "tlsSecret": "tls",
        "storeClaim": "store",
        "autoscaling": {"enabled": True, "authentication": "kafka"},
        "monitoring": {"enabled": True},
    }
    (tmp_path / "values.yaml").write_text(yaml.safe_dump(values))
    run_tool(helm, "lint", "--strict", CHART_DIRECTORY)
    rendered = run_tool(
        helm, "template", "shop", CHART_DIRECTORY, "--values", tmp_path / "values.yaml", "--kube-version", "1.31.0"
    )
    manifests = {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(rendered)}
    for role in "worker", "trainer":
        [container] = manifests["Deployment", f"shop-{role}"]["spec"]["template"]["spec"]["containers"]
        validate_command(container["args"], [variable["name"] for variable in container["env"]])
    (tmp_path / "nextpick.toml").write_text(manifests["ConfigMap", "shop"]["data"]["nextpick.toml"])
    monkeypatch.chdir(tmp_path)
    settings = load_settings()
    assert (settings.count, settings.get_feed("for_you").rules.at_most) == (12, {"brand": 3})
    assert manifests["ScaledObject", "shop-worker"]["spec"]["triggers"][0]["metadata"]["topic"] == "nextpick.events"
    assert manifests["PrometheusRule", "shop"]["spec"]["groups"][0]["rules"] == ALERT_RULES


@pytest.fixture
def render_chart(tmp_path):
    """Return a function that renders the chart with the given values, as manifests keyed by (kind, name)."""
    helm = install_conda_program("kubernetes-helm", ">=3.15", "helm")

    def render_chart(**values):
        (values_path := tmp_path / "values.yaml").write_text(yaml.safe_dump(values))
        options = "--values", values_path, "--namespace", "retail", "--kube-version", "1.31.0"
        manifests = yaml.safe_load_all(run_tool(helm, "template", "shop", CHART_DIRECTORY, *options))
        return {(manifest["kind"], manifest["metadata"]["name"]): manifest for manifest in manifests}

    return render_chart


def get_pod_spec(manifests, role):
    return manifests["Deployment", f"shop-{role}"]["spec"]["template"]["spec"]


@pytest.mark.parametrize(
    ("brokers", "override", "expected"),
    [
        ("kafka:9092", "", "kafka.retail.svc:9092"),
        (
            "kafka-a:9092, b.example.com:9093,[fd00::1]:9092",
            "",
            "kafka-a.retail.svc:9092,b.example.com:9093,[fd00::1]:9092",
        ),
        ("kafka:9092", "proxy:9094", "proxy:9094"),
    ],
)
def test_keda_brokers_resolve_from_another_namespace(render_chart, brokers, override, expected):
    manifests = render_chart(settings={"brokers": brokers}, autoscaling={"enabled": True, "brokers": override})
    assert manifests["ScaledObject", "shop-worker"]["spec"]["triggers"][0]["metadata"]["bootstrapServers"] == expected


def test_monitoring_resources_take_labels(render_chart):
    manifests = render_chart(monitoring={"enabled": True, "labels": {"release": "prometheus"}})
    expected = {"app.kubernetes.io/name": "nextpick", "app.kubernetes.io/instance": "shop", "release": "prometheus"}
    for kind in "PodMonitor", "PrometheusRule":
        assert manifests[kind, "shop"]["metadata"]["labels"] == expected


def test_pods_use_created_service_account(render_chart):
    manifests = render_chart(serviceAccount={"create": True, "annotations": {"example.com/role": "reader"}})
    assert manifests["ServiceAccount", "shop"]["metadata"]["annotations"] == {"example.com/role": "reader"}
    assert {get_pod_spec(manifests, role)["serviceAccountName"] for role in ("worker", "trainer")} == {"shop"}


@pytest.mark.parametrize(("name", "expected"), [("", "default"), ("existing", "existing")])
def test_pods_use_existing_service_account(render_chart, name, expected):
    manifests = render_chart(serviceAccount={"name": name})
    assert "ServiceAccount" not in {kind for kind, _ in manifests}
    assert get_pod_spec(manifests, "worker")["serviceAccountName"] == expected


def test_pods_take_pull_secrets_and_scheduling_constraints(render_chart):
    shared_values = {
        "imagePullSecrets": [{"name": "registry"}],
        "nodeSelector": {"pool": "cpu"},
        "tolerations": [{"key": "dedicated", "operator": "Exists"}],
    }
    trainer_values = {"nodeSelector": {"accelerator": "gpu"}}
    manifests = render_chart(**shared_values, trainer=trainer_values)
    for role, expected in ("worker", shared_values), ("trainer", shared_values | trainer_values):
        assert {field: get_pod_spec(manifests, role).get(field) for field in expected} == expected


@pytest.mark.parametrize(
    ("pod_ip", "expected"), [("10.0.0.7", "http://10.0.0.7:8000"), ("fd00::7", "http://[fd00::7]:8000")]
)
def test_worker_advertises_valid_url_for_pod_address(render_chart, pod_ip, expected):
    [container] = get_pod_spec(render_chart(), "worker")["containers"]
    [address] = [variable["value"] for variable in container["env"] if variable["name"] == "NEXTPICK_ADVERTISE"]
    settings = Settings(advertise=address.replace("$(POD_IP)", pod_ip), http_token="token")
    assert get_advertised_url(settings, ("::", 8000)) == expected
    assert "[::]:8000" in container["args"]


@pytest.mark.parametrize("volume_source", [{}, {"hostPath": {"path": "/var/lib/nextpick"}}])
def test_chart_mounts_volume_at_state_directory(render_chart, volume_source):
    pod_spec = get_pod_spec(render_chart(worker={"stateVolume": volume_source}, storeClaim="store"), "worker")
    [container] = pod_spec["containers"]
    [path] = [variable["value"] for variable in container["env"] if variable["name"] == "NEXTPICK_STATE_DIRECTORY"]
    assert {"name": "state", "mountPath": path} in container["volumeMounts"]
    assert {"name": "state"} | (volume_source or {"emptyDir": {}}) in pod_spec["volumes"]


def test_alerts_are_valid_and_fire_only_above_thresholds(tmp_path):
    promtool = install_debian_program("?or(?exact-name(prometheus),?exact-name(promtool))", "promtool")
    (tmp_path / "token").write_text("secret")
    config = (ROOT / "deploy/prometheus.yml").read_text().replace("/run/secrets/http_token", "token")
    (tmp_path / "prometheus.yml").write_text(config.replace("alerts.yml", str(ALERTS_PATH)))
    assert f"{len(ALERT_RULES)} rules found" in run_tool(promtool, "check", "config", tmp_path / "prometheus.yml")
    series = {"answered_total": "0+1000x60", "dead_letters_total": "0+1x29 30+100x30", "lag": "0x29 50000x30"}
    firing_query = "sum by (alertname) (ALERTS{alertstate='firing'})"
    expected = [{"labels": f'{{alertname="Nextpick{name}"}}', "value": 1} for name in ("Lagging", "DeadLetters")]
    test = {
        "interval": "1m",
        "input_series": [{"series": f'nextpick_{name}{{job="j"}}', "values": text} for name, text in series.items()],
        "promql_expr_test": [
            {"expr": firing_query, "eval_time": "25m", "exp_samples": []},
            {"expr": firing_query, "eval_time": "55m", "exp_samples": expected},
        ],
    }
    (tmp_path / "test.yml").write_text(yaml.safe_dump({"rule_files": [str(ALERTS_PATH)], "tests": [test]}))
    run_tool(promtool, "test", "rules", tmp_path / "test.yml")


@pytest.mark.parametrize("rule", ALERT_RULES, ids=lambda rule: rule["alert"])
def test_alert_uses_existing_metrics(rule):
    families = {family.name for family in WorkerMetrics().registry.collect()}
    assert {re.sub("_(total|bucket)$", "", name) for name in re.findall(r"nextpick_\w+", rule["expr"])} <= families
