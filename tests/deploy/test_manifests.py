"""The Compose file and the Kubernetes manifests, against their schemas and the real command."""

import re
import shutil
from pathlib import Path

import kubernetes_validate
import pytest
import yaml
from click.testing import CliRunner

from streamnb.cli import run
from streamnb.cli.main import streamnb

OLDEST_KUBERNETES = "1.32"
CUSTOM_KINDS = {"ScaledObject", "PodMonitor"}  # Their schemas come with their operators.


@pytest.fixture(scope="module")
def resources(tool, deploy, tmp_path_factory):
    """With those that are commented out."""
    folder = shutil.copytree(deploy / "kubernetes", tmp_path_factory.mktemp("deploy") / "all")
    kustomization = folder / "kustomization.yaml"
    kustomization.write_text(kustomization.read_text().replace("  # - ", "  - "))
    return list(yaml.safe_load_all(tool("kubectl", "kustomize", folder)))


@pytest.fixture
def settings_of(monkeypatch):
    """The settings that the service would start with."""

    def load(arguments, environment):
        started = []
        monkeypatch.setattr(run, "until_stopped", lambda settings, **_: started.append(settings))
        CliRunner().invoke(streamnb, arguments, env=environment, catch_exceptions=False)
        assert started, f"{arguments} is not a command that starts a service"
        return started[0]

    return load


def named(resources, kind, name):
    (found,) = [r for r in resources if (r["kind"], r["metadata"]["name"]) == (kind, name)]
    return found


def test_every_resource_fits_its_schema(resources):
    standard = [resource for resource in resources if resource["kind"] not in CUSTOM_KINDS]
    assert len(standard) == len(resources) - len(CUSTOM_KINDS)
    for resource in standard:
        kubernetes_validate.validate(resource, OLDEST_KUBERNETES, strict=True)


@pytest.mark.parametrize(
    ("kind", "role"),
    [
        *(("Deployment", role) for role in ("learner", "scorer", "enricher", "server")),
        ("StatefulSet", "joiner"),
    ],
)
def test_a_pod_starts_and_is_probed_and_scraped_where_it_listens(
    resources, settings_of, tmp_path, kind, role
):
    template = named(resources, kind, f"streamnb-{role}")["spec"]["template"]
    (container,) = template["spec"]["containers"]
    mounts = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
    volumes = {volume["name"]: volume for volume in template["spec"]["volumes"]}
    files = named(resources, "ConfigMap", volumes["settings"]["configMap"]["name"])["data"]
    variables = named(resources, "ConfigMap", container["envFrom"][0]["configMapRef"]["name"])
    config = Path(variables["data"]["STREAMNB_CONFIG"]).relative_to(mounts["settings"])
    (tmp_path / config).write_text(files[str(config)])
    environment = variables["data"] | {"STREAMNB_CONFIG": str(tmp_path / config)}
    settings = settings_of(container["args"], environment)

    (port,) = container["ports"]
    assert settings.http == f"0.0.0.0:{port['containerPort']}"
    assert container["livenessProbe"]["httpGet"] == {"path": "/healthz", "port": port["name"]}
    assert container["readinessProbe"]["httpGet"] == {"path": "/readyz", "port": port["name"]}
    monitor = named(resources, "PodMonitor", "streamnb")["spec"]
    labels = template["metadata"]["labels"]
    assert monitor["selector"]["matchLabels"].items() <= labels.items()
    assert monitor["podMetricsEndpoints"][0]["port"] == port["name"]
    assert labels[monitor["jobLabel"]].startswith("streamnb")

    assert container["securityContext"]["readOnlyRootFilesystem"]
    assert {"/tmp", settings.state_dir or "/tmp"} <= set(mounts.values())

    scaling = named(resources, "ScaledObject", "streamnb-scorer")["spec"]
    trigger = scaling["triggers"][0]["metadata"]
    assert environment[trigger["bootstrapServersFromEnv"]] == settings.bootstrap
    assert settings.bootstrap.partition(":")[0].endswith(".svc")  # KEDA is in another namespace.
    assert trigger["consumerGroup"] == settings.group("scorer")
    assert trigger["topic"] == settings.topics.events
    assert scaling["maxReplicaCount"] <= settings.partitions


@pytest.mark.parametrize("role", ["learner", "scorer", "joiner", "enricher", "server"])
def test_a_compose_service_finds_kafka_and_is_found_by_prometheus(
    compose, deploy, settings_of, role
):
    service = compose["services"][role]
    (config,) = service["configs"]
    assert service["environment"] == {"STREAMNB_CONFIG": config["target"]}
    environment = {"STREAMNB_CONFIG": compose["configs"][config["source"]]["file"]}
    settings = settings_of(service["command"], environment)

    listeners = compose["services"]["kafka"]["environment"]["KAFKA_ADVERTISED_LISTENERS"]
    assert f"INSIDE://{settings.bootstrap}" in listeners.split(",")
    prometheus = yaml.safe_load((deploy / "prometheus/prometheus.yml").read_text())
    (discovery,) = prometheus["scrape_configs"][0]["dns_sd_configs"]
    assert role in discovery["names"]
    assert settings.http == f"0.0.0.0:{discovery['port']}"
    assert f":{discovery['port']}/healthz" in service["healthcheck"]["test"][-1]
    assert settings.state_dir in [None, *(each["target"] for each in service.get("volumes", ()))]


def test_every_file_that_is_mounted_or_copied_exists(compose, deploy):
    volumes = [
        each for service in compose["services"].values() for each in service.get("volumes", ())
    ]
    mounted = [each["source"] for each in volumes if each["type"] == "bind"]
    build = compose["services"]["learner"]["build"]
    dockerfile = Path(build["context"], build["dockerfile"]).read_text()
    copied = " ".join(re.findall(r"^COPY ([^-].*) \S+$", dockerfile, re.MULTILINE)).split()
    assert mounted
    assert all(Path(build["context"], path).exists() for path in mounted + copied)
    assert set(copied) == set(re.findall("!(.+)", (deploy / "Dockerfile.dockerignore").read_text()))
