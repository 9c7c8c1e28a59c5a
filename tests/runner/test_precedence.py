"""A setting acts the same from a YAML, the command line and Python. These runs are planned, not measured."""

import contextlib
import io
import json
import sys
import warnings
from types import SimpleNamespace

import pytest
import yaml
from omegaconf import OmegaConf
from support import RECORDED

import tokattn
from tokattn import configs
from tokattn.attention.variants.sliding import sliding
from tokattn.devices.device import ANY_CPU
from tokattn.runner import command_line, composing, identity
from tokattn.runner import run as runner
from tokattn.runner.precedence import dotted, leaves
from tokattn.tokens.text import SAMPLES


def nested(settings):
    config = OmegaConf.create()
    for key, value in settings.items():
        OmegaConf.update(config, key, value)
    return OmegaConf.to_container(config)


def as_overrides(settings):
    return [f"{key}={json.dumps(value, separators=(',', ':'))}" for key, value in settings.items()]


@pytest.fixture
def planned(tmp_path, monkeypatch):
    """Plans an experiment under layers of the user's YAML and then overrides. A refusal gives its message."""
    plans = []

    def plan(experiment, request):
        made = experiment.points(request, ANY_CPU)
        experiment.executor(request, made)
        stored = identity.settings_of(request, made) | {"limits": getattr(request.settings, "limits", None)}
        stored |= {"wandb": request.settings.wandb, "about": request.settings.about}
        plans.append(
            SimpleNamespace(
                points=made.points, stored=repr(stored), digest=identity.digest_of(experiment, made)
            )
        )

    def planned(name, *layers, overrides=(), first=(), typed=False, **arguments):
        (tmp_path / "experiment").mkdir(exist_ok=True)
        for index, layer in enumerate(layers):
            layer = dict(layer)
            defaults = [*first, name, *layer.pop("defaults", ()), *([] if first else ["_self_"])]
            text = yaml.safe_dump({"defaults": defaults, **nested(layer)})
            name = f"mine{index}"
            (tmp_path / f"experiment/{name}.yaml").write_text(f"# @package _global_\n{text}")
        overrides = [*overrides, f"hydra.run.dir={tmp_path / 'out'}"]
        if typed:
            monkeypatch.setattr(sys, "argv", ["run", f"+experiment={name}", *overrides, "-cd", str(tmp_path)])
            with contextlib.redirect_stderr(io.StringIO()) as printed:
                return (
                    printed.getvalue().strip().removeprefix("error: ") if command_line.main() else plans[-1]
                )
        try:
            tokattn.run_experiment(name, overrides, config_dir=tmp_path, **arguments)
        except tokattn.UserError as error:
            return str(error)
        return plans[-1]

    monkeypatch.setattr(runner, "run", plan)
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")  # the command line sets these two for good
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
    return planned


def values(plan, axis):
    assert not isinstance(plan, str), plan
    return list(dict.fromkeys(point.axes[axis] for point in plan.points))


def outcome(plan):
    return plan if isinstance(plan, str) else (plan.stored, plan.digest)


NO_DOWNLOAD = {"checkpoint": None}


@pytest.mark.parametrize("first", [(), ("_self_",)], ids=["_self_ last", "_self_ first"])
@pytest.mark.parametrize(
    ("name", "settings", "axis", "expected"),
    [
        ("context_sweep", {"kernel": "xla"}, "kernel", ["xla"]),
        ("context_sweep", {"sweep.kernel": ["xla"]}, "kernel", ["xla"]),
        ("kv_cache", {"context": 512, **NO_DOWNLOAD}, "context", [512]),
        ("kv_cache", {"model.kv_heads": 2, **NO_DOWNLOAD}, "kv_heads", [2]),
        ("kv_cache", {"cache_dtype": None, **NO_DOWNLOAD}, "cache_dtype", ["float32"]),
        ("quality", {"attention.window": 4}, "window", [None, 4]),
        ("quality", {"window": 4}, "window", [None, 4]),
        ("quality", {"attention_settings.sinks.window": 4}, "window", [None, 16, 4]),
        ("quality", {"attention": "sliding"}, "attention", ["sliding"]),
        ("variants", {"attention.layers": ["sliding", "full"]}, "attention", ["sliding+full"]),
        ("d_model_sweep", {"model.position": "alibi"}, "position", ["alibi"]),
        ("d_model_sweep", {"model.d_model": 64}, "d_model", [64]),
        ("memory_table", {"model": "micro"}, "d_model", [64]),
    ],
)
def test_any_setting_replaces_an_experiments_list(planned, name, settings, axis, expected, first):
    assert values(planned(name, settings, first=first), axis) == expected
    assert values(planned(name, overrides=as_overrides(settings)), axis) == expected


@pytest.mark.parametrize("start", ["\ufeff# @package _global_", "# @package _global_", "# mine"])
def test_a_yaml_as_editors_save_it(planned, tmp_path, start):
    (tmp_path / "experiment").mkdir()
    path = tmp_path / "experiment/saved.yaml"
    path.write_bytes("\r\n".join([start, "defaults: [context_sweep, _self_]", "", "kernel: xla"]).encode())
    assert values(planned("saved"), "kernel") == ["xla"]
    path.write_text(f"{start}\ndefaults: [context_sweep, override /model: micro]", "utf-8")
    chosen = planned("saved")
    assert values(chosen, "d_model") == [64] if start.startswith("# @") else "must start with" in chosen


def test_a_yaml_can_choose_an_option_as_hydra_does(planned):
    layer = {"defaults": [{"override /attention": "sinks"}], "attention.first": 2}
    plan = planned("variants", layer)
    assert {repr(point.layer[0]) for point in plan.points} == {"sinks(window=512, first=2)"}


@pytest.mark.parametrize(
    ("earlier", "later", "axis", "expected"),
    [
        ({"sweep.batch": [1, 8]}, {"batch": 2}, "batch", [2]),
        ({"batch": 2}, {"sweep.batch": [1, 8]}, "batch", [1, 8]),
        ({"kv_heads": 1}, {"model.kv_heads": 2}, "kv_heads", [2]),
        ({"d_model": 128}, {"model.d_model": 64}, "d_model", [64]),
        ({"sweep.window": [2, 4]}, {"attention.window": 8}, "window", [None, 8]),
        ({"attention.window": 8}, {"window": 4}, "window", [None, 4]),
        (
            {"window": 4, "sweep.attention": ["full", "sliding", "sinks"]},
            {"attention_settings.sinks.window": 8},
            "window",
            [None, 4, 8],
        ),
        ({"attention_settings.sliding.window": 8}, {"window": 4}, "window", [None, 4]),
        ({"attention": "sinks"}, {"attention.window": 4}, "window", [4]),
        ({"attention": "sinks"}, {"attention": "latent"}, "attention", ["latent"]),
        ({"attention": "sinks", "window": 4}, {"sweep.attention": ["full"]}, "attention", ["full"]),
        ({"attention.layers": ["sinks", "full"]}, {"attention": "latent"}, "attention", ["latent"]),
        ({"attention": "sinks"}, {"attention.layers": ["linear", "full"]}, "attention", ["linear+full"]),
        ({"attention": "local_global"}, {"attention.layers": ["sinks"]}, "window", [512]),
        ({"attention": "local_global"}, {"attention.layers": ["gated_delta", "full"]}, "window", [None]),
        ({"attention": "local_global"}, {"attention.window": 8}, "window", [8]),
        (
            {"sweep.attention": ["latent"], "attention_settings.latent.kv_rank": 8},
            {"attention": "full"},
            "attention",
            ["full"],
        ),
    ],
)
def test_a_later_layer_replaces_an_earlier_one(planned, earlier, later, axis, expected):
    assert values(planned("variants", earlier, later), axis) == expected
    assert values(planned("variants", earlier, overrides=as_overrides(later)), axis) == expected


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("variants", {"kernel": "xla", "sweep.kernel": ["naive"]}, "both set kernel"),
        ("variants", {"kv_heads": 1, "model.kv_heads": 2}, "both set kv_heads"),
        ("variants", {"attention": "full", "sweep.attention": ["latent"]}, "both set attention"),
        ("variants", {"window": 4, "attention.window": 8}, "both set window"),
        ("variants", {"sweep.window": [4], "attention_settings.sinks.window": 8}, "both set window"),
        ("variants", {"attention.first": 1, "attention_settings.sinks.first": 2}, "both set first"),
        ("variants", {"attention.widow": 4}, "no attention here has it"),
        ("context_sweep", {"window": 4}, "no attention here has one"),
        ("context_sweep", {"attention_settings.latent.kv_rank": 8}, "not in this run"),
        ("memory_table", {"timing.rounds": 2}, "timing.rounds has no effect"),
        ("prefix_cache", {"sweep.batch": [1, 2]}, "sweep.batch has no effect"),
    ],
)
def test_what_conflicts_or_does_nothing_is_refused_from_anywhere(planned, name, settings, message):
    assert message in planned(name, settings)
    assert message in planned(name, overrides=as_overrides(settings))


def test_an_objects_settings_are_the_users_own(planned):
    assert values(planned("quality", attention=[sliding(window=32), "sinks"]), "window") == [32, 16]


# For each setting, a value other than any experiment's default. A list's is the plain setting's, listed.
STORY = str(SAMPLES / "story.txt")
OTHER = {
    **{"context": 96, "batch": 3, "d_model": 192, "kv_heads": 1, "window": 7, "position": "alibi", "seed": 5},
    **{"kernel": "xla", "dtype": "float16", "cache_dtype": "float16", "decoding": "naive"},
    **{
        "attention": "sinks",
        "model": "transformer-base",
        "hardware": "t4",
        "target": "t4",
        "model.name": "other",
        "about": "other",
    },
    **{"model.source": str(RECORDED / "llama"), "checkpoint": str(RECORDED / "llama")},
    **{"attention.window": 7, "attention.layers": ["sinks"], "attention_settings.sinks.first": 1},
    **{"timing.threads": 1, "timing.drift": 0.1, "limits.memory_bytes": 1e9, "limits.isolate": False},
    **{"wandb.mode": "offline", "wandb.project": "p", "wandb.entity": "e", "wandb.group": "g"},
    **{"wandb.public_names": ["n"], "processes.coordinator": "host", "max_measured_flops": 1.0},
    **{"data": STORY, "text_file": STORY, "text": "other", "tokenizer": "bytes", "unit": "characters"},
    **{"trace": STORY, "other_model": "claude-opus-4-7", "timezone": "UTC", "english": "de"},
    **{"corpus": str(SAMPLES / "parallel"), "only": "bill", "quantities": "step"},
    **{"concurrency": 3, "weight_format": "int4", "new_tokens": 5, "scale": 0.5},
    **{"folders": "nowhere", "hardware.name": "other", "model.mlp": "relu", "model.norm": "layer"},
}
WITHOUT_DOWNLOADS = {
    "kv_cache": NO_DOWNLOAD,
    "context_quality": NO_DOWNLOAD,
    "embedding": {"model": "micro"},
    "bpe": {"vocab_size": 260},
    "compare": {"folders": str(RECORDED.parents[1] / "experiments/format_1")},
}


def other_value(key, default):
    if key in OTHER:
        return OTHER[key]
    if key.startswith("sweep."):
        return [OTHER[key.removeprefix("sweep.")]]
    if isinstance(default, bool):
        return not default
    if isinstance(default, list):
        return default[:1]
    return default / 2 if isinstance(default, float) else 2 * default or 1


def every_setting(name):
    config = OmegaConf.to_container(composing.compose([f"+experiment={name}"], None)[0])
    found = {
        dotted(key): value for key, value in leaves(config) if key[0] not in ("_target_", "claims", "runs")
    }
    # One of the hardware's hundred constants stands for all.
    found = {key: value for key, value in found.items() if ".timing." not in key or key.endswith(".step_s")}
    found |= dict.fromkeys(config.keys() & {"model", "attention", "hardware"})
    if "sweep" in config:
        found |= dict.fromkeys(["attention.window", "attention.layers", "attention_settings.sinks.first"])
        found |= dict.fromkeys(["model.kv_heads", "model.position"])
    aliases = {"model.kv_heads": 1, "model.position": "alibi", "model.d_model": 192}
    settings = {key: aliases.get(key) or other_value(key, value) for key, value in found.items()}
    if name == "embedding":  # whose default is bytes
        settings["tokenizer"] = "nonesuch"
    if name == "claims":
        settings |= {"runs.bill": "bill token_inflation=2", "claims.scores_1k.tolerance": 1.0}
    return settings


@pytest.mark.slow
@pytest.mark.parametrize("name", configs.options("experiment"))
def test_every_setting_acts_and_acts_alike_from_a_yaml_the_command_line_and_python(planned, name):
    base = WITHOUT_DOWNLOADS.get(name, {})
    usual = planned(name, base)
    assert not isinstance(usual, str), usual
    for key, value in every_setting(name).items():
        overrides = [f"{key}={value}"] if isinstance(value, str) else as_overrides({key: value})
        written = planned(name, base, {key: value})
        from_python, typed = (planned(name, base, overrides=overrides, typed=way) for way in (False, True))
        assert outcome(from_python) == outcome(typed) != outcome(usual), key
        if isinstance(written, str) and isinstance(typed, str):
            continue  # both are refused, in words that name their own experiment
        assert outcome(written) == outcome(typed), key
        axis = key.rpartition(".")[2]
        if key in (axis, f"sweep.{axis}") and axis in written.points[0].axes:
            taken = set(values(written, axis)) - {None, "own"}
            assert taken == {OTHER[axis]}, key
