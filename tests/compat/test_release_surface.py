"""Nothing that a release offered has gone or changed. Additions are free."""

import json
import re

import pytest
import torch
import yaml
from prometheus_client.parser import text_string_to_metric_families

import chart
import release_surface
from release_surface import REQUIRED, breaks
from releases import TODAY, install


def assert_kept(released, today):
    assert released, "the release's side of the comparison is empty"
    assert not (found := breaks(released, today)), "\n".join(found)


@pytest.mark.parametrize("part", ["library", "commands", "configuration"])
def test_names_arguments_flags_and_keys(release, part):
    assert_kept(release_surface.of(release)[part], release_surface.of(TODAY, release)[part])


def test_every_configuration_key_is_tried_with_a_value_that_it_accepts(release):
    surface = release_surface.of(release)
    accepted = {line.partition(" = ")[0] for line in surface["configuration"]}
    assert {".".join(key) for key in surface["configuration keys"]} - accepted == set()


def wire_names(code):
    """The names that begin the rows of the protocol's tables: messages, fields and error codes."""
    text = (code.root / "docs/protocol.md").read_text()
    cells = re.findall(r"^\| ([^|]+)\|", text, re.MULTILINE)
    return {name: True for cell in cells for name in re.findall(r"`(\w+)`", cell)}


def test_the_documented_wire(release):
    assert_kept(wire_names(release), wire_names(TODAY))


def leaves(value, path=""):
    """Each scalar in a JSON value, with its path. A list's items share one path."""
    if isinstance(value, dict):
        for key, each in value.items():
            yield from leaves(each, f"{path}/{key}")
    elif isinstance(value, list):
        for each in value:
            yield from leaves(each, f"{path}[]")
    else:
        yield path, value


def json_facts(name, text):
    for path, value in leaves(json.loads(text), name):
        yield f"{path} is {'a number' if type(value) in (int, float) else type(value)}", True
        if path.endswith("/state"):
            yield f"{path} may be {value}", True


def metric_facts(text):
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            yield sample.name, family.type
            yield from ((f"{sample.name}/{label}", True) for label in sample.labels)
            if "le" in sample.labels:
                yield f"{sample.name}/le={sample.labels['le']}", True


def test_json_output_metrics_and_log_fields(
    release, released_python, new_daemon, package, checkpoint
):
    path, idle = package("relu", "cpu"), checkpoint("idle", {"w": torch.ones(3)})

    def observe(code):
        daemon = new_daemon("--device", "cpu", "--budget", "1GiB", "--log-format", "json")
        install(code, daemon).start()
        metrics = released_python(f"""
            client = weighthost.Client({daemon.socket!r})
            client.load({str(path)!r}), client.load({str(idle)!r}), client.park('idle')
            try:
                client.show('absent')  # An error counter has no labels until it has counted.
            except weighthost.ModelNotFoundError:
                pass
            model = weighthost.attach('relu', socket={daemon.socket!r})
            client.load({str(package("tanh", "cpu"))!r}, 'relu')
            hasattr(client, 'history') and client.history('relu')  # Waits for the digests.
            client.metrics()
        """)
        facts = dict(metric_facts(metrics))
        for verb in (["list"], ["show", "relu"], ["status"], ["inspect", path]):
            printed = code.weightctl("--socket", daemon.socket, *verb, "--json")
            facts.update(json_facts(verb[0], printed))
        released_python("model.close()")
        return facts | dict(json_facts("log", daemon.log.splitlines()[0]))

    assert_kept(observe(release), observe(TODAY))


def schema_facts(node, definitions, path="values"):
    if "$ref" in node:
        node = definitions[node["$ref"].rpartition("/")[2]]
    yield path, True
    types = node.get("type", [])
    for each in [*([types] if isinstance(types, str) else types), *node.get("enum", [])]:
        yield f"{path}/may be {each}", True
    children = node.get("properties", {}) | {"*": node.get("additionalProperties")}
    for name, child in (children | {"[]": node.get("items")}).items():
        if isinstance(child, dict):
            yield from schema_facts(child, definitions, f"{path}/{name}")
    for name in node.get("required", []):
        yield f"{path}/{name}/required", REQUIRED


def chart_values(code):
    return yaml.safe_load((code.root / "helm/weighthost/values.yaml").read_text())


def chart_facts(code):
    schema = json.loads((code.root / "helm/weighthost/values.schema.json").read_text())
    facts = dict(schema_facts(schema, schema["definitions"]))
    defaults = dict(leaves(chart_values(code), "values"))
    # The user need not give a value for which the chart has a default.
    for path in [path for path, value in facts.items() if value == REQUIRED]:
        if any(f"{each}/".startswith(path.removesuffix("required")) for each in defaults):
            del facts[path]
    return facts | {f"{path}/default": value for path, value in defaults.items()}


def test_chart_values_and_their_defaults(release):
    assert_kept(chart_facts(release), chart_facts(TODAY))


def test_the_chart_renders_the_values_of_the_release(release):
    values = chart_values(release) | {"mode": "daemonSet", "models": {"a": {"source": "hf://a/b"}}}
    values["gpu"]["mode"], values["budget"]["cpu"] = "none", "1Gi"
    assert chart.Rendered(values).config["models"]["a"]["source"] == "hf://a/b"
