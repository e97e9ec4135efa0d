"""Reads a project's manifest, and writes the one that a test runs, in which stubs replace agents and models."""

import codecs
import datetime
import importlib
import json
import re
from pathlib import Path
from typing import Any

from ._values import Json

# The keys that say how an agent does its work. The others, which say how the system treats it, hold for a stub too.
KEYS_OF_A_KIND = (
    *("binary", "exec", "worker", "stdout", "env"),
    *("model", "instructions", "on_message", "tools", "approve", "max_turns", "max_repairs", "add_state_in_messages"),
)
KEYS_KEPT_BY_A_MODEL = ("fallback", "input_price", "output_price", "cached_input_price", "cache_write_price")
REQUIRED_VARIABLE = re.compile(r"(?<!\$)\$\{([A-Za-z_]\w*)\}", re.ASCII)


def find_manifest(path: Path) -> Path:
    """`path` is a manifest, or a folder in a project."""
    path = path.absolute()
    if path.is_file():
        return path.parent.resolve() / path.name
    if not path.is_dir():
        raise FileNotFoundError(f"there is no {path}; give the project's folder, or its muster.toml")
    for folder in (path.resolve(), *path.resolve().parents):
        if (folder / "muster.toml").is_file():
            return folder / "muster.toml"
    raise FileNotFoundError(f"there is no muster.toml in {path} or above; give the project's folder")


def read_manifest(file: Path) -> Json:
    """Call this once Muster has accepted the file, since its errors are the better ones."""
    data = file.read_bytes()
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")
    cause: Exception | None = None
    # Python 3.10 has no `tomllib`, and pytest brings `tomli` there. That also reads TOML 1.1, as Muster does.
    for parser in ("tomllib", "tomli"):
        try:
            return dict(importlib.import_module(parser).loads(text))
        except (ImportError, ValueError) as error:
            cause = cause if isinstance(cause, ValueError) else error
    raise RuntimeError(f"this Python cannot read {file} ({cause}); run `pip install 'tomli>=2.4'`")


def secret_variables(manifest: Json, real_models: set[str]) -> set[str]:
    """The variables that the manifest says are secret, apart from the keys of the models that the test may call."""
    tables = [*manifest.get("agents", {}).values(), *manifest.get("mcp", {}).values()]
    secrets = {name for table in tables for name in table.get("secrets", ())}
    return secrets | model_keys(manifest, set(manifest.get("models", ())) - real_models)


def model_keys(manifest: Json, models: set[str]) -> set[str]:
    return {manifest["models"][name].get("api_key_env") for name in models} - {None}


def stub_agent(manifest: Json, name: str, command: list[str]) -> None:
    table = {key: value for key, value in manifest["agents"][name].items() if key not in KEYS_OF_A_KIND}
    if "worker" not in manifest["agents"][name]:
        table.pop("history", None)
    words = [word.replace("${", "$${") for word in command]
    manifest["agents"][name] = without_required_variables(table) | {"worker": words, "replicas": 1}


def stub_model(manifest: Json, name: str, url: str, *, is_scripted: bool) -> None:
    table = manifest["models"][name]
    # A program may work without a model if none is set, and must then go on doing so.
    is_optional = any("binary" in each and each.get("model") == name for each in manifest.get("agents", {}).values())
    model = without_required_variables(table["model"]) if is_optional and not is_scripted else name
    kept = {key: table[key] for key in KEYS_KEPT_BY_A_MODEL if key in table}
    manifest["models"][name] = {"provider": "openai", "api": "chat", "base_url": url, "model": model, **kept}


def without_required_variables(value: Any) -> Any:
    """Makes a variable that is not set read as empty."""
    if isinstance(value, dict):
        return {key: without_required_variables(item) for key, item in value.items()}
    if isinstance(value, list):
        return [without_required_variables(item) for item in value]
    return REQUIRED_VARIABLE.sub(r"${\1:-}", value) if isinstance(value, str) else value


def as_toml(manifest: Json) -> str:
    return "".join(f"{toml_value(key)} = {toml_value(value)}\n" for key, value in manifest.items())


def toml_value(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{toml_value(key)} = {toml_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(toml_value(item) for item in value) + "]"
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat().replace("+00:00", "Z")
    if isinstance(value, float):
        return repr(value)
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
